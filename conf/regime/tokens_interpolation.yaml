defaults:
  - _tokens
  - _self_

_target_: lightning_video.regimes.TokenInterpolationRegime
frames: 5
durations: [0.5, 0.25]
window: 2
caption_dropout: 0.5
random_backbone: false
