views: [top]
img_size: 16
frame_sizes:
  observation.images.top: [16, 16]
feature_key: blocks-5acbc6cee8fb
obs_horizon: 2
stride: 1
chunk: 2
exec_n: 1
action_hz: 30.0
step_hz: 30.0
act_fields: [action]
proprio_fields: []
needs: []
