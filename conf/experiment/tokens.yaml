# @package _global_
# Teach the starter image model key frames, which the starter interpolator fills in.
defaults:
  - override /regime: tokens
  - override /model: tokens_tiny
  - override /codec: tokens
  - override /text: tokens
  - override /data: demo_rows

name: tokens
steps: 1400
weights: starter:tokens_image
regime:
  transformer:
    optim:
      decay: {start: 300, end: 1400}
  # A model this small is best taken at its word, and is thrown by a boost that it never trained with.
  first_frame: {temperature: 0.8, text_boost: 0.0}
  sampler: {temperature: 0.3, text_boost: 0.0}
  interpolation: {top_k: 1, text_boost: 0.0}
