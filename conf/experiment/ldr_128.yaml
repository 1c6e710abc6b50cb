# @package _global_
# The published size and recipe, on one task. Collision and bouncing take steps=20000.
defaults:
  - override /regime: ldr
  - override /model: ldr
  - override /data: physics

name: ldr_128
steps: 10000
checkpoint_every: 2000
validate_every: 2000
weights: null
data: {size: 128, batch_size: 4, validation_batch_size: 4, workers: 2}
trainer: {precision: bf16-mixed}
regime:
  accumulate: 64  # for a global batch of 256: divide by the number of ranks
