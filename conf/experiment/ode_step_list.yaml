# @package _global_
# ODE regression on the Wan starter, to four steps at full size, as a baseline for the consistency methods.
defaults: [ode, override /regime/sampler: step_list, _self_]

name: ode_step_list
steps: 600
validate_every: null
keep_best: null
weights: starter:wan
data: {batch_size: 8}
regime:
  student: {optim: {decay: {start: 50, end: 600}}}
  ode: {chunks: 1, pairs: {chunks: 1, steps: 8, variants: 32}}
  validation_steps: [1, 2]
  history: false
