# Many starts, for a model that sees one frame at a time.
defaults:
  - demo
  - _self_

clips: 1200
validation_clips: 48
batch_size: 8
