# @package _global_
# Continuous-time consistency distillation (sCM) of the Wan starter.
defaults:
  - override /regime: scm
  - override /codec: starter
  - override /text: starter
  - override /data: demo

name: scm
steps: 500
weights: starter:wan
teacher: ${from_weights:teacher.weights,${weights}}  # a distilled run keeps its own teacher
lora: null
data: {batch_size: 8}
