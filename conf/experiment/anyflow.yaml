# @package _global_
# Both stages of AnyFlow on the Wan starter: a flow map for any number of steps, and then DMD beside it.
defaults:
  - override /regime: anyflow
  - override /codec: starter
  - override /text: starter
  - override /data: demo

name: anyflow
steps: 400
weights: starter:wan
teacher: ${from_weights:teacher.weights,${weights}}  # a distilled run keeps its own teacher
lora: null
data: {batch_size: 8}
