# @package _global_
# Train the small text-to-image token model that the video stages freeze.
defaults:
  - override /regime: tokens_image
  - override /model: tokens_tiny
  - override /codec: tokens
  - override /text: tokens
  - override /data: demo_pictures

name: tokens_image
steps: 1000
weights: null
regime:
  transformer:
    optim:
      decay: {start: 250, end: 1000}
