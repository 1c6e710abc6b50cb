# @package _global_
# The starter teacher, from random weights.
defaults:
  - history
  - _self_

name: history_starter
steps: 5000
weights: null
data:
  clips: 1440
  batch_size: 16
regime:
  transformer:
    optim: {kind: muon, lr: 3e-3, warmup: 50, decay: {start: 1500, end: 5000}}
