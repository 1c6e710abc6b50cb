# @package _global_
# The starter student, from the starter teacher.
defaults:
  - pyramid
  - _self_

name: pyramid_starter
steps: 2400
data:
  clips: 1440
  batch_size: 16
regime:
  transformer:
    optim: {kind: muon, lr: 2e-3, warmup: 50, decay: {start: 800, end: 2400}}
