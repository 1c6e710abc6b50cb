# @package _global_
# Remove a moving object from synthetic clips, from random weights. This is how the starter is made.
defaults:
  - override /regime: removal
  - override /model: helios_tiny
  - override /codec: starter
  - override /data: scenes

name: removal
steps: 1500
weights: null
lora: null
teacher: null  # a removal run to distil from
distillation:  # what is copied from it
  weight: 0.01
  output: true
  features: {student: [1], teacher: [1], weights: null, kl_temperature: null}
model:
  num_layers: 3
