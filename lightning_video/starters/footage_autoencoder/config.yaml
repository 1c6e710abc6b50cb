format: 1
name: footage_autoencoder
seed: 0
steps: 4000
checkpoint_every: 500
keep_last: 2
keep_best: null
validate_every: null
export_every: null
samples: null
tf32: false
strategy: auto
logger: null
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: 32-true
  log_every_n_steps: 10
  enable_progress_bar: false
regime:
  _target_: lightning_video.regimes.AutoencoderRegime
  vae:
    _target_: lightning_video.options.Role
    model:
      _target_: lightning_video.options.WanVae
      base_dim: 32
      z_dim: 16
      dim_mult:
      - 1
      - 1
      - 1
      num_res_blocks: 1
      is_residual: true
      patch_size: 2
    weights: null
    lora: null
    base_loras: []
    optim:
      _target_: lightning_video.options.Optim
      lr: 0.003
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
      schedule: null
      adamw_lr_factor: 1.0
      scale_by_batch: false
      prodigy: null
    ema: null
    recompute: false
    compile: false
    frozen_dtype: float32
    checkpoint_path: null
    attention: null
    attention_backend: null
    offload: false
    lean: true
  frames: 9
  crop: 32
  kl_weight: 1.0e-06
  commit_weight: 1.0
  plain_weight: 0.0
  roll: false
  code_warmup: 0
  latent_noise: 0.05
  accumulate: 1
data:
  _target_: lightning_video.data.PhotoWorld
  clips: 2000
  chunks: 1
  size:
  - 64
  - 64
  validation_clips: 96
  batch_size: 4
  validation_batch_size: 24
  workers: 0
  cache: null
