views: [top, wrist]
img_size: 16
frame_sizes:
  top: [8, 8]
  wrist: [8, 8]
feature_key: 2x2
obs_horizon: 2
stride: 2
chunk: 3
exec_n: 2
action_hz: 20.0
step_hz: 20.0
act_fields: [action]
proprio_fields: [state]
needs: [task, goal]
