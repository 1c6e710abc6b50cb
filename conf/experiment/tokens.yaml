# @package _global_
# Teach the starter image model key frames, which the starter interpolator fills in.
defaults:
  - override /regime: tokens
  - override /model: tokens_tiny
  - override /codec: tokens
  - override /text: tokens
  - override /data: demo_rows

name: tokens
steps: 1800
weights: starter:tokens_image
regime:
  transformer:
    optim:
      decay: {start: 400, end: 1800}
