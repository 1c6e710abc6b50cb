# @package _global_
# Remove an object from synthetic clips, from random weights. This is how the starter is made.
defaults:
  - override /regime: removal
  - override /model: helios_tiny
  - override /codec: starter
  - override /data: scenes

name: removal
steps: 2000
weights: null
lora: null
teacher: null  # a removal run to distil from
model:
  num_layers: 3
