# Many clips of two chunks. A row may start at any of their frames.
defaults:
  - demo
  - _self_

clips: 1200
chunks: 2
batch_size: 8
validation_batch_size: 48
