smoothness:
  _target_: lightning_video.options.Smoothness
  weight: 0.01
