# What discrete consistency, sCM, rCM and AnyFlow share.
defaults:
  - _frozen
  - _self_

student:
  weights: ${weights}
  base_loras: ${base_loras}
  lora: ${lora}
  optim: {lr: 3e-4, betas: [0.9, 0.99], weight_decay: 0.0, clip: null, warmup: 10, decay: {start: 50, end: 400}}
  recompute: false
teacher:
  weights: ${teacher}
  base_loras: ${first_set:${base_loras},${from_weights:teacher.base_loras,null}}
teacher_sampler:
  steps: ${from_weights:model.steps,30}
  guidance: ${from_weights:model.guidance,5.0}
  guidance_low: ${from_weights:model.guidance_low,null}
  solver: ${from_weights:scheduler.solver,unipc}
  shift: ${from_weights:scheduler.shift,3.0}
  solver_settings: ${from_weights:scheduler.solver_settings,null}
teacher_guidance: 1.0
samples_per_prompt: null
validation_steps: [1, 2]
