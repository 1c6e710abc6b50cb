# The paper's settings.
defaults:
  - distance: vgg
  - _self_

_target_: lightning_video.regimes.LDRRegime
predictor:
  model: ${if_null:${weights},${model}}
  weights: ${weights}
  optim:
    kind: adamw
    lr: 1e-4
    betas: [0.9, 0.999]
    weight_decay: 0.01
    clip: 1.0
    warmup: 0
    decay: null
  ema: null
frames: 32
full_horizon_at: 8000
reconstruction_weight: 1.0
latent_weight: 0.5
accumulate: 1
