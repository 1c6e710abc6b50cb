# @package _global_
# Helios's history and pyramid recipes.
defaults: [helios, _self_]

regime:
  transformer:
    optim: {betas: [0.9, 0.999], weight_decay: 1e-4, warmup: 0, decay: null}
    recompute: true
    frozen_dtype: bfloat16
  schedule: {shift: null}
  sampler: {guidance: 5.0, solver: unipc, shift: {kind: exponential}}
  dropout: {t2v: 0.4, i2v: 0.0, v2v: 0.4}
  corruption: {probability: 0.9, short: 0.33333333333333, mid: 0.33333333333333, long: 0.33333333333333}
  saturation: null
  caption_dropout: 0.0
