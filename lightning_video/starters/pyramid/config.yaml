format: 1
name: pyramid_starter
seed: 0
steps: 2400
checkpoint_every: 500
validate_every: null
trainer:
  accelerator: auto
  devices: 1
  precision: 32-true
  log_every_n_steps: 10
regime:
  _target_: lightning_video.regimes.PyramidRegime
  transformer:
    _target_: lightning_video.options.Role
    model: null
    weights: starter:history
    lora: null
    optim:
      _target_: lightning_video.options.Optim
      lr: 0.002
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
        start: 800
        end: 2400
        floor: 0.02
    ema: null
    recompute: false
    frozen_dtype: float32
  codec:
    _target_: lightning_video.options.Codec
    weights: starter:autoencoder
  text:
    _target_: lightning_video.options.TextEncoder
    weights: starter:text
    length: 16
    negative: ''
  window:
    _target_: lightning_video.options.HistoryWindow
    chunk: 3
    long: 4
    mid: 2
    short: 1
  schedule:
    _target_: lightning_video.options.FlowSchedule
    weighting: uniform
    logit_mean: 0.0
    logit_std: 1.0
    mode_scale: 1.29
    shift: null
  sampler:
    _target_: lightning_video.options.PyramidSampler
    pyramid:
      _target_: lightning_video.options.Pyramid
      stages: 3
      ranges: null
      gamma: 0.3333333333333333
      shift: 1.0
    steps:
    - 6
    - 6
    - 6
    shift: null
    count: stock
    guidance: 2.0
    solver: euler
  items:
  - 1
  - 1
  - 1
  dropout:
    _target_: lightning_video.options.HistoryDropout
    t2v: 0.15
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
  caption_dropout: 0.1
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
