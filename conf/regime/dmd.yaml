defaults:
  - _latent
  - gan: heads
  - sampler: pyramid
  - reward: null
  - _self_

_target_: lightning_video.regimes.DMDRegime
student:
  weights: ${weights}
  lora: ${lora}
  base_loras: ${base_loras}
  optim: {lr: 1e-4, betas: [0.0, 0.999], weight_decay: 0.0, clip: 10.0, decay: {start: 20, end: 80, floor: 0.1}}
  ema: {decay: 0.9, start: 0}
  recompute: false
critic:
  weights: ${teacher}
  lora: ${lora}
  base_loras: ${first_set:${base_loras},${from_weights:teacher.base_loras,null}}
  optim: {lr: 6e-4, betas: [0.0, 0.999], weight_decay: 0.0, clip: 10.0, decay: null}
  recompute: false
teacher:
  weights: ${teacher}
  base_loras: ${first_set:${base_loras},${from_weights:teacher.base_loras,null}}
teacher_sampler: {steps: 20, guidance: 2.0, solver: unipc, shift: 3.0}
ratio: 5
teacher_guidance: 1.0
critic_guidance: 0.0
score_shift: 5.0  # high noise is where a student learns to spread its samples
self_rollout: null
last_step_only: false
stage_output: false
decoupled: null
regularizers: {}  # add with +regime/regularizers=[consistency,mean_variance]
history: true
image_encoder: ${from_weights:image_encoder,null}
text_only: null
dropout: {t2v: 0.5}  # starting from text alone is the hard part
ode: null
ode_teacher: null
