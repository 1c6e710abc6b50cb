# More starts still, for a model that learns which frames are likely.
defaults:
  - demo
  - _self_

clips: 4800
batch_size: 32
validation_batch_size: 48
