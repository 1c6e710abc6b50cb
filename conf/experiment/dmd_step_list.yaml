# @package _global_
# DMD on the Wan starter, to four steps at full size, as a baseline for the consistency methods.
defaults: [dmd, override /regime/sampler: step_list, _self_]

name: dmd_step_list
steps: 800
validate_every: null
keep_best: null
weights: starter:wan
teacher: ${from_weights:teacher.weights,${weights}}
data: {batch_size: 8}
regime:
  student: {optim: {decay: {start: 40, end: 160}}}
  validation_steps: [1, 2]
  history: false
  dropout: null
  corruption: null
  saturation: null
  gan: null
