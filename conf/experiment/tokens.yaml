# @package _global_
# Teach the starter image model key frames, which the starter interpolator fills in.
defaults:
  - override /regime: tokens
  - override /model: tokens_tiny
  - override /codec: tokens
  - override /text: tokens
  - override /data: demo_key_frames

name: tokens
steps: 3200
weights: starter:tokens_image
regime:
  # Two frames a row learn the direction several times sooner than more do.
  frames: 2
  sets: 2
  durations: [0.25]
  transformer:
    optim:
      lr: 7e-3
      adamw_lr_factor: 0.6
      decay: {start: 800, end: 3200}
  # A model this small is best taken at its word, and is thrown by a boost that it never trained with.
  first_frame: {temperature: 0.9, text_boost: 0.0}
  sampler: {top_k: 1, text_boost: 0.0}
  interpolation: {top_k: 1, text_boost: 0.0}
