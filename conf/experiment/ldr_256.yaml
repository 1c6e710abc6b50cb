# @package _global_
# The published recipe at 256x256, on one task.
defaults:
  - ldr_128
  - _self_

name: ldr_256
data: {size: 256, batch_size: 2, validation_batch_size: 2}
regime:
  accumulate: 128  # for a global batch of 256: divide by the number of ranks
