# @package _global_
# The starter codec for real footage: twice the width and latent channels, trained on photographs and textures.
defaults:
  - autoencoder
  - override /data: photos
  - _self_

name: footage_autoencoder
model: {base_dim: 32, z_dim: 16}
data: {clips: 2000, chunks: 1, validation_clips: 96, batch_size: 4, validation_batch_size: 24}
regime:
  latent_noise: 0.05
  vae:
    optim: {lr: 3e-3}
