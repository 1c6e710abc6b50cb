# @package _global_
# Learn uniform motion from random weights in a minute, as a quick start for other tasks and for sweeps.
defaults:
  - override /regime: ldr
  - override /regime/distance: pixel
  - override /model: ldr_tiny
  - override /data: physics

name: ldr_uniform
steps: 400
weights: null
regime:
  frames: 12
  full_horizon_at: 200
  predictor:
    optim: {lr: 2e-3, warmup: 10, decay: {start: 150, end: 400}}
