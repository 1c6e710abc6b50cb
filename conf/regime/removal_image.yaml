_target_: lightning_video.regimes.ImageRemovalRegime
student:
  model: ${if_null:${weights},${model}}
  weights: ${weights}
  lora: ${lora}
  optim:
    kind: muon_moebius
    lr: 1.5e-2
    betas: [0.9, 0.95]
    weight_decay: 0.0
    clip: 1.0
    warmup: 20
    decay: {start: 600, end: 2000}
  ema: null
  recompute: false
teacher: "${if_set:${teacher},{weights:${teacher}}}"
codec: ${codec}
schedule: {prediction: velocity, logit_normal: false, min_timestep: 80, max_timestep: 999, offset: 0.0}
sampler: {steps: 10, guidance: 1.0}
paste: {kind: feather, dilation: 1, closing: 0, compensate: false}
latent_mask: max
task_weight: 1.0
cosine: false
perceptual: null
distillation:  # with a teacher
  weight: 0.01
  features: {student: [2], teacher: [2], weights: null, kl_temperature: null}
  output: true
adaptive: true
reset_unet: false
accumulate: 1
