# @package _global_
# Train one small encoder on eight tasks at once. This is how starter:perceiver is made.
defaults:
  - override /regime: perceiver
  - override /model: perceiver_tiny
  - override /data: task_scenes

name: perceiver
steps: 4500
checkpoint_every: 1500
validate_every: 1500
weights: null
regime:
  drop_path: 0.0
  search: {steps: 64}
  encoder:
    positions: bilinear
    optim: {kind: muon, lr: 3e-3, weight_decay: 0.1, clip: 1.0, warmup: 50, decay: {start: 2500, end: 4500}}
