# @package _global_
# Train a small VQ model that turns frames into codes. This is how its starter is made.
defaults:
  - override /regime: autoencoder
  - override /model: vq_tiny
  - override /data: demo_frames

name: tokens_tokenizer
steps: 1800
weights: null
lora: null
regime:
  frames: 1
  crop: null
  commit_weight: 0.05
  code_warmup: 600
  latent_noise: 0.1
  vae:
    optim: {decay: {start: 600, end: 1800}}
