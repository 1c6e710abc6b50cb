# @package _global_
# CogVideo's stage 1 at its published size and layout, on your footage and image model.
defaults:
  - override /regime: tokens
  - override /model: tokens_9b
  - override /codec: tokens
  - override /text: tokens
  - override /data: folder

name: tokens_9b
steps: 500000
checkpoint_every: 2000
validate_every: 10000
weights: null  # a run of tokens_image with model=tokens_9b; none is shipped
# The size is 20 times the stride of the tokenizer, here that of the starter.
data: {size: 160, batch_size: 4, validation_batch_size: 4, workers: 2}
trainer:
  precision: bf16-mixed
  limit_val_batches: 16
regime:
  transformer:
    optim:
      kind: adamw
      lr: 2e-4
      weight_decay: 1e-4
      clip: 0.1
      warmup: 500
      schedule: {kind: cosine, steps: 500000}
    recompute: true
  interpolator: null
  durations: [4.0]
  dropout: 0.1
  first_frame: {clusters: {count: 500}}
  sampler: {clusters: {count: 500}, guidance: 3.0, suffix: ' video'}
  interpolation: {clusters: {count: 500}}
