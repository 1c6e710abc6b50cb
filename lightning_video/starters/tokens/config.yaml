format: 1
name: tokens
seed: 0
steps: 12000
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
regime:
  _target_: lightning_video.regimes.TokenRegime
  transformer:
    _target_: lightning_video.options.Role
    model: null
    weights: starter:tokens_image
    lora: null
    base_loras: []
    optim:
      _target_: lightning_video.options.Optim
      lr: 0.005
      kind: muon
      betas:
      - 0.9
      - 0.95
      eps: 1.0e-08
      weight_decay: 0.0
      clip: 1.0
      warmup: 30
      decay:
        _target_: lightning_video.options.Decay
        start: 1000
        end: 12000
        floor: 0.01
      schedule: null
      adamw_lr_factor: 0.4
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
  interpolator:
    _target_: lightning_video.options.Role
    model: null
    weights: starter:tokens_interpolation
    lora: null
    base_loras: []
    optim: null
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
    weights: starter:tokens_tokenizer
    tile: 512
  text:
    _target_: lightning_video.options.TokenText
    weights: starter:text
    unit: s
    generic: video
    specials: null
  frames: 5
  durations:
  - 0.5
  sets: 1
  window: null
  first_frame:
    _target_: lightning_video.options.TokenSampler
    top_k: 16
    temperature: 0.9
    clusters: null
    guidance: null
    text_boost: 0.0
    suffix: ''
  sampler:
    _target_: lightning_video.options.TokenSampler
    top_k: 1
    temperature: 1.05
    clusters: null
    guidance: null
    text_boost: 0.0
    suffix: ''
  interpolation:
    _target_: lightning_video.options.TokenSampler
    top_k: 1
    temperature: 1.05
    clusters: null
    guidance: null
    text_boost: 0.0
    suffix: ''
  caption_dropout: 0.1
  dropout: 0.0
  random_backbone: false
  samples: true
  accumulate: 1
data:
  _target_: lightning_video.data.DemoWorld
  clips: 1200
  chunks: 4
  validation_clips: 96
  varied: 0.0
  batch_size: 6
  validation_batch_size: 48
  workers: 0
  cache: null
