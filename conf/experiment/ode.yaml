# @package _global_
# Prepare a pyramid model for a few steps, by regression on its own trajectories.
defaults:
  - override /regime: ode
  - override /codec: starter
  - override /text: starter
  - override /data: demo

name: ode
steps: 200
validate_every: 100
keep_best: {metric: val/teacher_gap, mode: min}
weights: starter:pyramid
teacher: null  # the pyramid model that makes the pairs; `weights` by default
lora: null
