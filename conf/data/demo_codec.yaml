# Single chunks, some of them in many colours, so that a codec also carries other footage.
defaults:
  - demo
  - _self_

clips: 1200
chunks: 1
validation_clips: 48
varied: 0.25
batch_size: 4
