format: 1
name: autoencoder
seed: 0
steps: 4000
checkpoint_every: 500
validate_every: 1000
trainer:
  accelerator: auto
  devices: 1
  precision: 32-true
  log_every_n_steps: 10
regime:
  _target_: lightning_video.regimes.AutoencoderRegime
  vae:
    _target_: lightning_video.options.Role
    model:
      _target_: lightning_video.options.WanVae
      base_dim: 16
      z_dim: 8
      dim_mult:
      - 1
      - 1
      - 1
      num_res_blocks: 1
      is_residual: true
      patch_size: 2
    weights: null
    lora: null
    optim:
      _target_: lightning_video.options.Optim
      lr: 0.005
      kind: muon
      betas:
      - 0.9
      - 0.99
      eps: 1.0e-08
      weight_decay: 0.0
      clip: 1.0
      warmup: 50
      decay:
        _target_: lightning_video.options.Decay
        start: 1500
        end: 4000
        floor: 0.02
    ema: null
    recompute: false
    frozen_dtype: float32
  frames: 9
  crop: 32
  kl_weight: 1.0e-06
  latent_noise: 0.1
  accumulate: 1
data:
  _target_: lightning_video.data.DemoWorld
  clips: 1200
  chunks: 1
  validation_clips: 48
  varied: 0.25
  batch_size: 4
  validation_batch_size: 24
  workers: 0
  cache: null
