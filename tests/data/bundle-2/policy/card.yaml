views: [top]
img_size: 16
frame_sizes:
  top: [16, 16]
feature_key: build-cd0e05aeb983
obs_horizon: 1
stride: 1
chunk: 2
exec_n: 1
action_hz: 10.0
step_hz: 10.0
act_fields: [action, grip]
proprio_fields: [state]
needs: [task]
dims:
  state: [2, 0]
act_dims:
  action: [0]
