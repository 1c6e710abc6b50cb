# @package _global_
# The small stock Wan model, from random weights. `model` can also make it image-to-video, or two experts.
defaults:
  - history
  - override /model: wan_tiny
  - _self_

name: wan_starter
steps: 4000
weights: null
data: {clips: 1440, batch_size: 16}
regime:
  history: false
  dropout: null
  corruption: null
  saturation: null
  bare: 0.0
  transformer:
    optim: {kind: muon, lr: 3e-3, warmup: 50, decay: {start: 1200, end: 4000}}
