# The published settings of pretraining.
_target_: lightning_video.regimes.PerceiverRegime
encoder:
  model: ${if_null:${weights},${model}}
  weights: ${weights}
  prompts: null
  size: ${oc.select:data.size,null}
  frames: null
  window: null
  optim:
    kind: adamw
    lr: 1e-3
    betas: [0.9, 0.95]
    eps: 1e-6
    weight_decay: 0.2
    clip: 0.1
    warmup: 0
    decay: null
    schedule: null
    layer_decay: 1.0
  ema: null
drop_path: 0.1
gather: false
balance_weight: 0.0
importance_weight: 0.0
search: {beam: 2, length_penalty: 0.0, steps: 21}
accumulate: 1
