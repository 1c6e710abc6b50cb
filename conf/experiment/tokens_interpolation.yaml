# @package _global_
# Teach the starter image model to fill in frames, and so raise a clip's rate.
defaults:
  - override /regime: tokens_interpolation
  - override /model: tokens_tiny
  - override /codec: tokens
  - override /text: tokens
  - override /data: demo_rows

name: tokens_interpolation
steps: 1800
weights: starter:tokens_image
regime:
  transformer:
    optim:
      decay: {start: 400, end: 1800}
