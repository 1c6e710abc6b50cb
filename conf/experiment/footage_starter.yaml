# @package _global_
# The starter for real footage, from random weights.
defaults:
  - history
  - override /data: photos
  - _self_

name: footage_starter
steps: 4500
weights: null
model: {in_channels: 16, ffn_dim: 512, rope_theta: 4.0}
codec: {weights: 'starter:footage_autoencoder'}
text: {length: 48}
data: {clips: 400, size: [96, 128], whole: 0.4, batch_size: 4, validation_clips: 12}
regime:
  dropout: {t2v: 0.4}
  transformer:
    optim: {kind: muon, lr: 3e-3, warmup: 50, decay: {start: 1500, end: 4500}}
