model:
  _target_: lightning_video.options.PerceiverReward
  weights: starter:perceiver
  typical: null  # the mean cosine of that run's held-out pairs
  spread: null   # the deviation of its cosines
scores: {text_alignment: 1.0}
start: 0
