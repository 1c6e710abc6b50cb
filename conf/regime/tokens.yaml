defaults:
  - _tokens
  - _self_

_target_: lightning_video.regimes.TokenRegime
interpolator:
  weights: starter:tokens_interpolation
frames: 5
durations: [1.0]
sets: 1
window: null
first_frame: {top_k: 16, temperature: 1.0, clusters: null, guidance: null, text_boost: 1.4, suffix: ''}
interpolation: {top_k: 12, temperature: 1.05, clusters: null, guidance: null, text_boost: 1.4, suffix: ''}
random_backbone: false
samples: true
