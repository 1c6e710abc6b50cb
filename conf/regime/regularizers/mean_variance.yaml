mean_variance:
  _target_: lightning_video.options.MeanVariance
  weight: 1.0
  mean: 0.0
  variance: 1.0
  per: sample
  frames: all
