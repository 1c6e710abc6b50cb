# Longer clips, whose key frames lie further apart.
defaults:
  - demo_rows
  - _self_

chunks: 4
batch_size: 6
