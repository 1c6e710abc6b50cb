format: 1
name: footage_starter
seed: 0
steps: 4500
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
  _target_: lightning_video.regimes.HistoryRegime
  transformer:
    _target_: lightning_video.options.Role
    model:
      _target_: lightning_video.options.Helios
      num_layers: 4
      num_attention_heads: 4
      attention_head_dim: 32
      ffn_dim: 512
      in_channels: 16
      text_dim: 32
      freq_dim: 64
      rope_dim:
      - 8
      - 12
      - 12
      rope_theta: 4.0
      zero_history_timestep: true
      guidance_cross_attn: true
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
        end: 4500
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
    weights: starter:footage_autoencoder
    tile: 512
  text:
    _target_: lightning_video.options.TextEncoder
    weights: starter:text
    length: 48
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
    noise_range: null
  sampler:
    _target_: lightning_video.options.FlowSampler
    steps: 20
    guidance: 2.0
    solver: unipc
    shift: 3.0
    solver_settings: null
    guidance_low: null
  dropout:
    _target_: lightning_video.options.HistoryDropout
    t2v: 0.4
    i2v: 0.1
    v2v: 0.2
  corruption:
    _target_: lightning_video.options.Corruption
    probability: 0.7
    short: 0.3
    mid: 0.3
    long: 0.3
    per: frame
    blur: null
  saturation:
    _target_: lightning_video.options.Saturation
    probability: 0.2
    low: 0.7
    high: 1.3
  input_corruption: null
  recycling: null
  caption_dropout: 0.1
  bare: 0.08
  history: true
  experts: both
  image_encoder: null
  text_only: null
  accumulate: 1
data:
  _target_: lightning_video.data.PhotoWorld
  clips: 400
  chunks: 3
  size:
  - 96
  - 128
  whole: 0.4
  validation_clips: 12
  batch_size: 4
  validation_batch_size: 8
  workers: 0
  cache: null
