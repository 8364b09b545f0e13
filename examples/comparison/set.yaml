# Each ${...} is read from the run's own .hydra/config.yaml.
version: 1

build: policy.py:Policy
call: policy.py:act
args: ${model}

dataset: ${dataset}
val: ${val}
encoder: ${encoder}
encode: ${image}
views: ${views}
tokens: ${model.tokens}
obs_horizon: ${horizon}
chunk: ${model.chunk}
exec_n: 2

runs:
  cls_1cam:
    path: runs/cls_1cam*
    normalize: &scaled
      action: {mean: action_mean, std: action_std}
  cls_2cam_raw: runs/cls_2cam_raw*
  patch_1cam_raw: runs/patch_1cam_raw*
  patch_2cam:
    path: runs/patch_2cam*
    normalize: *scaled
