format: 1
name: wan_starter
seed: 0
steps: 4000
checkpoint_every: 500
keep_last: 2
keep_best: null
validate_every: 1000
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
  _target_: lightning_video.regimes.HistoryRegime
  transformer:
    _target_: lightning_video.options.Role
    model:
      _target_: lightning_video.options.Wan
      num_layers: 4
      num_attention_heads: 8
      attention_head_dim: 16
      ffn_dim: 256
      in_channels: 8
      out_channels: 8
      text_dim: 32
      freq_dim: 64
      expand_timesteps: false
      boundary_ratio: null
    weights: null
    lora: null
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
        start: 1200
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
  codec:
    _target_: lightning_video.options.Codec
    weights: starter:autoencoder
    tile: 512
  text:
    _target_: lightning_video.options.TextEncoder
    weights: starter:text
    length: 16
    negative: ''
    prefix: ''
    dropped: ''
    dtype: null
    device: null
  window:
    _target_: lightning_video.options.HistoryWindow
    chunk: 3
    long: 4
    mid: 2
    short: 1
  schedule:
    _target_: lightning_video.options.FlowSchedule
    weighting: logit_normal
    logit_mean: 0.0
    logit_std: 1.0
    mode_scale: 1.29
    shift: 3.0
  sampler:
    _target_: lightning_video.options.FlowSampler
    steps: 20
    guidance: 2.0
    solver: unipc
    shift: 3.0
    solver_settings: null
  dropout: null
  corruption: null
  saturation: null
  input_corruption: null
  recycling: null
  caption_dropout: 0.1
  bare: 0.0
  history: false
  accumulate: 1
data:
  _target_: lightning_video.data.DemoWorld
  clips: 1440
  chunks: 4
  validation_clips: 96
  varied: 0.0
  batch_size: 16
  validation_batch_size: 24
  workers: 0
  cache: null
