# More starts still, for a model that learns which frames are likely.
defaults:
  - demo
  - _self_

clips: 2400
batch_size: 24
validation_batch_size: 48
