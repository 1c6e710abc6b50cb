defaults:
  - _frozen
  - sampler: pyramid
  - _self_

_target_: lightning_video.regimes.OdeRegime
student:
  weights: ${weights}
  lora: ${lora}
  base_loras: ${base_loras}
  optim: {lr: 3e-4, betas: [0.9, 0.99], weight_decay: 0.0, clip: 10.0, warmup: 10, decay: {start: 50, end: 200}}
  ema: null
  recompute: false
ode_teacher:
  weights: ${first_set:${teacher},${weights}}
  base_loras: ${base_loras}
ode:
  weight: 1.0
  chunks: 2
  pairs: {chunks: 2, steps: 6, guidance: 2.0, variants: 16}
  pairs_path: null
last_step_only: false
