# @package _global_
# Teach the starter image model key frames, which the starter interpolator fills in.
defaults:
  - override /regime: tokens
  - override /model: tokens_tiny
  - override /codec: tokens
  - override /text: tokens
  - override /data: demo_key_frames

name: tokens
steps: 12000
weights: starter:tokens_image
regime:
  durations: [0.5]
  transformer:
    optim:
      adamw_lr_factor: 0.4
      decay: {start: 1000, end: 12000, floor: 0.01}
  # A model this small is best taken at its word, and is thrown by a boost that it never trained with.
  first_frame: {temperature: 0.9, text_boost: 0.0}
  sampler: {top_k: 1, text_boost: 0.0}
  interpolation: {top_k: 1, text_boost: 0.0}
