format: 1
name: tokens_tokenizer
seed: 0
steps: 600
checkpoint_every: 500
keep_last: 2
keep_best: null
validate_every: null
tf32: false
strategy: auto
logger: null
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: 32-true
  log_every_n_steps: 10
regime:
  _target_: lightning_video.regimes.AutoencoderRegime
  vae:
    _target_: lightning_video.options.Role
    model:
      _target_: lightning_video.options.VqVae
      block_out_channels:
      - 8
      - 8
      - 16
      - 32
      layers_per_block: 1
      latent_channels: 4
      num_vq_embeddings: 64
      norm_num_groups: 2
      mid_block_add_attention: false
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
        start: 200
        end: 600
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
  frames: 1
  crop: null
  kl_weight: 1.0e-06
  commit_weight: 0.05
  plain_weight: 0.01
  roll: true
  code_warmup: 200
  latent_noise: 0.0
  accumulate: 1
data:
  _target_: lightning_video.data.DemoWorld
  clips: 1200
  chunks: 4
  validation_clips: 48
  varied: 0.0
  batch_size: 8
  validation_batch_size: 24
  workers: 0
  cache: null
