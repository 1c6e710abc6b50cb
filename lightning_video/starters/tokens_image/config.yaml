format: 1
name: tokens_image
seed: 0
steps: 1200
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
  _target_: lightning_video.regimes.TokenImageRegime
  transformer:
    _target_: lightning_video.options.Role
    model:
      _target_: lightning_video.options.TokenTransformer
      layers: 3
      width: 96
      heads: 4
      text_length: 32
      position_offset: 32
      grid: null
      vocabulary: null
    weights: null
    lora: null
    optim:
      _target_: lightning_video.options.Optim
      lr: 0.003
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
        start: 400
        end: 1200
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
  codec:
    _target_: lightning_video.options.Codec
    weights: starter:tokens_tokenizer
  text:
    _target_: lightning_video.options.TokenText
    weights: starter:text
    unit: s
    generic: video
    specials: null
  frames: 1
  durations:
  - 0.5
  - 0.25
  - 0.125
  sampler:
    _target_: lightning_video.options.TokenSampler
    top_k: 16
    temperature: 1.0
    clusters: null
    guidance: null
    text_boost: 1.4
    suffix: ''
  caption_dropout: 0.1
  dropout: 0.0
  accumulate: 1
data:
  _target_: lightning_video.data.DemoWorld
  clips: 2400
  chunks: 4
  validation_clips: 96
  varied: 0.0
  batch_size: 24
  validation_batch_size: 48
  workers: 0
  cache: null
