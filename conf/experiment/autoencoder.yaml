# @package _global_
# Train a small Wan VAE from random weights. This is how the starter codec is made.
defaults:
  - override /regime: autoencoder
  - override /model: wan_vae_tiny
  - override /data: demo_codec

name: autoencoder
steps: 4000
weights: null
lora: null
