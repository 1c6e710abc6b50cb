model:
  _target_: lightning_video.options.MotionReward
  typical: 0.02
  spread: 1.0
scores: {motion: 1.0}
start: 0
