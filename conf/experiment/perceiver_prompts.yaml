# @package _global_
# Teach starter:perceiver a new task by prompt tuning, with the encoder frozen.
defaults:
  - override /regime: perceiver
  - override /data: task_sizes

name: perceiver_prompts
steps: 300
weights: starter:perceiver
model: null
regime:
  drop_path: 0.0
  encoder:
    prompts: {deep: 10, fc: added, classes: 2}
    optim: {lr: 1e-2, weight_decay: 1e-4, clip: 1.0, warmup: 20, decay: {start: 100, end: 300}}
