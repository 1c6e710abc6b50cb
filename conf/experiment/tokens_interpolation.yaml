# @package _global_
# Teach the starter image model to fill in frames, and so raise a clip's rate.
defaults:
  - override /regime: tokens_interpolation
  - override /model: tokens_tiny
  - override /codec: tokens
  - override /text: tokens
  - override /data: demo_rows

name: tokens_interpolation
steps: 3000
weights: starter:tokens_image
regime:
  frames: 3
  durations: [0.25, 0.125]
  window: null  # the ball wraps round the edges, and windows do not
  sampler: {top_k: 1, text_boost: 0.0}
  transformer:
    optim:
      lr: 6e-3
      adamw_lr_factor: 0.4
      decay: {start: 600, end: 3000}
