defaults:
  - _latent
  - gan: heads
  - _self_

_target_: lightning_video.regimes.DMDRegime
student:
  weights: ${weights}
  lora: ${lora}
  optim: {lr: 1e-4, betas: [0.0, 0.999], weight_decay: 0.0, clip: 10.0, decay: null}
  ema: {decay: 0.95, start: 0}
  recompute: false
critic:
  weights: ${teacher}
  lora: ${lora}
  optim: {lr: 3e-4, betas: [0.0, 0.999], weight_decay: 0.0, clip: 10.0, decay: null}
  recompute: false
teacher:
  weights: ${teacher}
sampler:
  pyramid: {stages: 3}
  steps: [2, 2, 2]
  shift: null
  count: stock
teacher_sampler: {steps: 20, guidance: 2.0, solver: unipc, shift: 3.0}
ratio: 5
teacher_guidance: 1.0
critic_guidance: 0.0
score_shift: 3.0
self_rollout: null
