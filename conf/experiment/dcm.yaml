# @package _global_
# Discrete consistency distillation of the Wan starter. With weights=starter:history it continues earlier chunks.
defaults:
  - override /regime: dcm
  - override /codec: starter
  - override /text: starter
  - override /data: demo

name: dcm
steps: 800
weights: starter:wan
teacher: ${from_weights:teacher.weights,${weights}}  # a distilled run keeps its own teacher
lora: null
data: {batch_size: 8}
