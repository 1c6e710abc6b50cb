# @package _global_
# Discrete consistency distillation of Wan 1.3B, with the settings of Causal Forcing.
defaults: [dcm, /published: consistency, override /data: prompts, _self_]

name: dcm_1_3b
steps: 5000
regime:
  student: {optim: {warmup: 0}, ema: {decay: 0.99}}
  teacher_guidance: 2.0
  form: flow
  levels: 48
