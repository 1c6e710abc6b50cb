# What the history and pyramid regimes share.
defaults:
  - _latent
  - _self_

transformer:
  model: ${if_null:${weights},${model}}
  weights: ${weights}
  lora: ${lora}
  base_loras: ${base_loras}
  optim:
    kind: adamw
    lr: 5e-4
    betas: [0.9, 0.99]
    weight_decay: 0.0
    clip: 1.0
    warmup: 20
    decay: {start: 100, end: 500}
  ema: null
  recompute: false
caption_dropout: 0.1
input_corruption: null
