# @package _global_
# rCM on the Wan starter: sCM alone at first, and then sCM plus DMD.
defaults:
  - override /regime: rcm
  - override /codec: starter
  - override /text: starter
  - override /data: demo

name: rcm
steps: 500
weights: starter:wan
teacher: ${from_weights:teacher.weights,${weights}}  # a distilled run keeps its own teacher
lora: null
data: {batch_size: 8}
