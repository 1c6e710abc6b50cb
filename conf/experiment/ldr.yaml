# @package _global_
# Learn how a ball rebounds, from random weights, at a size for a CPU. This is how starter:ldr is made.
defaults:
  - ldr_uniform
  - override /model: ldr_billiards
  - override /data: billiards
  - _self_

name: ldr
steps: 1500
validate_every: 500
regime:
  frames: 16
  full_horizon_at: 300
  predictor:
    optim: {kind: muon, lr: 3e-3, decay: {start: 700, end: 1500}}
