# @package _global_
# Distil the starter teacher into a student that takes a few steps.
defaults:
  - override /regime: dmd
  - override /codec: starter
  - override /text: starter
  - override /data: demo

name: dmd
steps: 400
validate_every: 200
keep_best: {metric: val/teacher_gap, mode: min}
weights: starter:pyramid
teacher: ${from_weights:teacher.weights,starter:history}  # a distilled run keeps its own teacher
lora: null
