policy:
  ckpt_dir: blocks_e0001
  chunk: 2
  exec_n: 1
action:
  hz: 30.0
  preview_time: 0.03333333333333333
cameras:
  wrist: false
