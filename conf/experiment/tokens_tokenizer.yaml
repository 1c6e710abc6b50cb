# @package _global_
# Train a small VQ model that turns frames into codes. This is how its starter is made.
defaults:
  - override /regime: autoencoder
  - override /model: vq_tiny
  - override /data: demo_frames

name: tokens_tokenizer
steps: 3000
weights: null
lora: null
regime:
  frames: 1
  crop: null
  commit_weight: 0.25
  latent_noise: 0.15
  vae:
    optim: {decay: {start: 1000, end: 3000}}
