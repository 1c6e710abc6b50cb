# @package _global_
# Pretrain the published base size with experts, on the published mix under datasets=.
defaults:
  - override /regime: perceiver
  - override /model: perceiver_base
  - override /data: task_published

name: perceiver_base
steps: 230000
checkpoint_every: 5000
weights: null
datasets: ???  # the folder that holds the data sets
model:
  experts: {count: 8, top_k: 2, routing: attribute, replaces: both, location: odd, noise: normal}
regime:
  encoder:
    optim: {warmup: 10000, schedule: {kind: cosine, steps: 230000}}
trainer:
  precision: bf16-mixed
