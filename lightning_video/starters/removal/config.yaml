format: 1
name: removal
seed: 0
steps: 2000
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
  _target_: lightning_video.regimes.RemovalRegime
  transformer:
    _target_: lightning_video.options.Role
    model:
      _target_: lightning_video.options.Helios
      num_layers: 3
      num_attention_heads: 4
      attention_head_dim: 32
      ffn_dim: 256
      in_channels: 8
      text_dim: 32
      freq_dim: 64
      rope_dim:
      - 8
      - 12
      - 12
      rope_theta: 0.5
      zero_history_timestep: true
      guidance_cross_attn: true
    weights: null
    lora: null
    base_loras: []
    optim:
      _target_: lightning_video.options.Optim
      lr: 0.004
      kind: muon
      betas:
      - 0.9
      - 0.99
      eps: 1.0e-08
      weight_decay: 0.0
      clip: 1.0
      warmup: 30
      decay:
        _target_: lightning_video.options.Decay
        start: 600
        end: 2000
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
  teacher: null
  distillation:
    _target_: lightning_video.options.Distillation
    weight: 0.01
    features:
      _target_: lightning_video.options.FeatureTaps
      student:
      - 2
      teacher:
      - 2
      weights: null
      kl_temperature: null
    output: true
  perceptual: null
  task_weight: 1.0
  adaptive: true
  window:
    _target_: lightning_video.options.HistoryWindow
    chunk: 3
    long: 4
    mid: 2
    short: 1
  overlap: null
  dropout: null
  corruption:
    _target_: lightning_video.options.Corruption
    probability: 0.5
    short: 0.15
    mid: 0.15
    long: 0.15
    per: frame
    blur: null
  schedule:
    _target_: lightning_video.options.FlowSchedule
    weighting: uniform
    logit_mean: 0.0
    logit_std: 1.0
    mode_scale: 1.29
    shift: 3.0
    noise_range: null
  sampler:
    _target_: lightning_video.options.FlowSampler
    steps: 4
    guidance: 1.0
    solver: euler
    shift: 3.0
    solver_settings: null
    guidance_low: null
  paste:
    _target_: lightning_video.options.Paste
    kind: feather
    dilation: 2
    closing: 0
    compensate: false
  num_embeddings: 20
  hole_weight: 2.0
  sees_source: false
  accumulate: 1
data:
  _target_: lightning_video.data.MaskedScenes
  world: discs
  clips: 600
  chunks: 2
  validation_clips: 48
  background: 0.25
  foreground: 0.0
  masks:
    _target_: lightning_video.options.MovingMasks
    shapes:
      _target_: lightning_video.options.RandomMasks
      preset: medium_512
      size: null
      area:
      - 0.0
      - 1.0
    borrowed: 0.5
    still: 0.5
    speed: 3.0
  batch_size: 16
  validation_batch_size: 16
  workers: 0
  cache: null
