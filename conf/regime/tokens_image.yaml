defaults:
  - _tokens
  - _self_

_target_: lightning_video.regimes.TokenImageRegime
frames: 1
durations: [1.0, 0.5, 0.25]
sampler: {top_k: 16, temperature: 1.0}
