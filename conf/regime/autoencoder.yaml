_target_: lightning_video.regimes.AutoencoderRegime
vae:
  model: ${if_null:${weights},${model}}
  weights: ${weights}
  lora: ${lora}
  optim:
    kind: muon
    lr: 5e-3
    betas: [0.9, 0.99]
    weight_decay: 0.0
    clip: 1.0
    warmup: 50
    decay: {start: 1500, end: 4000}
  ema: null
frames: 9
crop: 32
kl_weight: 1e-6
commit_weight: 1.0
plain_weight: 0.0
roll: false
code_warmup: 0
latent_noise: 0.1
accumulate: 1
