# @package _global_
# Fit the starter for real footage to your clips, on a CPU. Give data.path.
defaults:
  - history
  - override /data: folder
  - _self_

name: footage
steps: 1000
weights: starter:footage
data:
  size: ${from_weights:data.size,128}
  batch_size: 4
regime:
  dropout: {t2v: 0.5}  # a few clips are learnt mostly from their captions alone
  sampler: {guidance: 1.0}
  transformer:
    optim: {kind: muon, lr: 3e-3, decay: {start: 300, end: 1000}}
