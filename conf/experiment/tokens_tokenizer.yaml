# @package _global_
# Train a small VQ model that turns frames into codes. This is how its starter is made.
defaults:
  - override /regime: autoencoder
  - override /model: vq_tiny
  - override /data: demo_frames

name: tokens_tokenizer
steps: 600
weights: null
lora: null
regime:
  frames: 1
  crop: null
  commit_weight: 0.05
  plain_weight: 0.01
  roll: true
  code_warmup: 200
  latent_noise: 0.0
  vae:
    optim: {decay: {start: 200, end: 600}}
