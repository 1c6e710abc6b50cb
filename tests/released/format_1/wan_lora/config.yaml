format: 1
name: wan
seed: 0
steps: 2
checkpoint_every: 500
keep_last: 2
keep_best: null
validate_every: null
tf32: false
strategy: auto
logger: null
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  precision: 32-true
  log_every_n_steps: 10
regime:
  _target_: lightning_video.regimes.HistoryRegime
  transformer:
    _target_: lightning_video.options.Role
    model: null
    weights: <root>/wan
    lora:
      _target_: lightning_video.options.Lora
      rank: 2
      alpha: null
      targets: null
      exclude: []
      full: []
      dropout: 0.0
    optim:
      _target_: lightning_video.options.Optim
      lr: 0.01
      kind: adamw
      betas:
      - 0.9
      - 0.99
      eps: 1.0e-08
      weight_decay: 0.0
      clip: 1.0
      warmup: 0
      decay: null
      schedule: null
      adamw_lr_factor: 1.0
      scale_by_batch: false
      prodigy: null
    ema: null
    recompute: true
    compile: false
    frozen_dtype: float32
    checkpoint_path: null
    attention: null
    attention_backend: null
    offload: false
  codec:
    _target_: lightning_video.options.Codec
    weights: <root>/wan
  text:
    _target_: lightning_video.options.TextEncoder
    weights: <root>/wan
    length: 8
    negative: blurred
    prefix: ''
  window:
    _target_: lightning_video.options.HistoryWindow
    chunk: 2
    long: 16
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
    steps: 2
    guidance: 5.0
    solver: unipc
    shift: 3.0
  dropout: null
  corruption: null
  saturation: null
  input_corruption: null
  recycling: null
  caption_dropout: 0.5
  bare: 0.0
  history: false
  accumulate: 1
data:
  _target_: lightning_video.data.VideoFolder
  path: <root>/clips
  sources: null
  size:
  - 32
  - 32
  fps: 16.0
  reductions: []
  lengths: []
  validation: 0.3
  batch_size: 1
  validation_batch_size: 1
  workers: 0
  cache: <root>/cache
