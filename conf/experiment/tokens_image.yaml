# @package _global_
# Train the small text-to-image token model that the video stages freeze.
defaults:
  - override /regime: tokens_image
  - override /model: tokens_tiny
  - override /codec: tokens
  - override /text: tokens
  - override /data: demo_pictures

name: tokens_image
steps: 1200
weights: null
regime:
  durations: [0.5, 0.25, 0.125]
  transformer:
    optim:
      lr: 3e-3
      decay: {start: 400, end: 1200}
