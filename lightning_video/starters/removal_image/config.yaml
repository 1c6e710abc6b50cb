format: 1
name: removal_image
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
  _target_: lightning_video.regimes.ImageRemovalRegime
  student:
    _target_: lightning_video.options.Role
    model:
      _target_: lightning_video.options.Moebius
      latent_channels: 8
      sample_size: 8
      block_out_channels:
      - 32
      - 64
      layers_per_block: 1
      num_attention_heads: 4
      norm_num_groups: 4
      local_size: 5
      cross_attention_dim: 16
      embedding_dim: 16
      num_embeddings: 4
      open_ends: true
    weights: null
    lora: null
    base_loras: []
    optim:
      _target_: lightning_video.options.Optim
      lr: 0.015
      kind: muon_moebius
      betas:
      - 0.9
      - 0.95
      eps: 1.0e-08
      weight_decay: 0.0
      clip: 1.0
      warmup: 20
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
  teacher: null
  codec:
    _target_: lightning_video.options.Codec
    weights: starter:autoencoder
    tile: 512
  schedule:
    _target_: lightning_video.options.NoiseSchedule
    prediction: velocity
    logit_normal: false
    min_timestep: 80
    max_timestep: 999
    offset: 0.0
  sampler:
    _target_: lightning_video.options.Ddim
    steps: 10
    strength: 1.0
    guidance: 1.0
  paste:
    _target_: lightning_video.options.Paste
    kind: feather
    dilation: 1
    closing: 0
    compensate: false
  latent_mask: max
  task_weight: 1.0
  cosine: false
  perceptual: null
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
  adaptive: true
  reset_unet: false
  accumulate: 1
data:
  _target_: lightning_video.data.ImageScenes
  world: discs
  foreground: 0.0625
  masks:
    _target_: lightning_video.options.RandomMasks
    preset: medium_512
    size: null
    area:
    - 0.0
    - 0.2
  validation_scenes: 192
  batch_size: 16
  validation_batch_size: 48
  workers: 0
