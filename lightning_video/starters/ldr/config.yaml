format: 1
name: ldr
seed: 0
steps: 1500
checkpoint_every: 500
keep_last: 2
keep_best: null
validate_every: 500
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
  _target_: lightning_video.regimes.LDRRegime
  predictor:
    _target_: lightning_video.options.Role
    model:
      _target_: lightning_video.options.LDR
      keypoints: 4
      grid: 16
      groups: 4
      encoder_widths:
      - 8
      - 16
      - 16
      - 24
      - 24
      - 32
      - 32
      correction_width: 32
      correction_gain: 6.0
      bound: 0.1
      kappa: 0.15
      blend_down:
      - 16
      - 32
      blend_up:
      - 16
      - 8
      generator_widths:
      - 8
      - 16
      - 32
      residual_blocks: 1
    weights: null
    lora: null
    optim:
      _target_: lightning_video.options.Optim
      lr: 0.003
      kind: muon
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 0.01
      clip: 1.0
      warmup: 10
      decay:
        _target_: lightning_video.options.Decay
        start: 700
        end: 1500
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
  distance:
    _target_: lightning_video.options.PixelPyramid
    levels: 4
  frames: 16
  full_horizon_at: 300
  reconstruction_weight: 1.0
  latent_weight: 0.5
  accumulate: 1
data:
  _target_: lightning_video.data.SimulatedPhysics
  tasks:
  - billiards
  size: 32
  mirror: 0.5
  recolour: 0.8
  validation_clips: 32
  batch_size: 2
  validation_batch_size: 8
  workers: 0
