consistency:
  _target_: lightning_video.options.Consistency
  weight: 0.25
