# @package _global_
# The starter student, from the starter teacher.
defaults:
  - pyramid
  - _self_

name: pyramid_starter
steps: 3000
data:
  clips: 1440
regime:
  transformer:
    optim: {kind: muon, lr: 2e-3, warmup: 50, decay: {start: 1000, end: 3000}}
