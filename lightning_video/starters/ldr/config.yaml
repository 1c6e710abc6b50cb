format: 1
name: ldr
seed: 0
steps: 400
checkpoint_every: 500
keep_last: 2
keep_best: null
validate_every: null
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
      bound: 0.5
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
      lr: 0.002
      kind: adamw
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 0.01
      clip: 1.0
      warmup: 10
      decay:
        _target_: lightning_video.options.Decay
        start: 150
        end: 400
        floor: 0.02
    ema: null
    recompute: false
    frozen_dtype: float32
  distance:
    _target_: lightning_video.options.PixelPyramid
    levels: 4
  frames: 12
  full_horizon_at: 200
  reconstruction_weight: 1.0
  latent_weight: 0.5
  accumulate: 1
data:
  _target_: lightning_video.data.SimulatedPhysics
  tasks:
  - uniform
  size: 32
  mirror: 0.5
  validation_clips: 64
  batch_size: 2
  validation_batch_size: 8
  workers: 0
