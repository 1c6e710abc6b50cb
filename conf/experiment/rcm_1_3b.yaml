# @package _global_
# rCM on Wan 1.3B, with the published settings.
defaults: [scm_1_3b, override /regime: rcm, _self_]

name: rcm_1_3b
regime:
  critic:
    optim: {lr: 4e-7, betas: [0.0, 0.999], weight_decay: 0.01, clip: null, warmup: 100}
    recompute: true
    frozen_dtype: ${regime.student.frozen_dtype}
  ratio: 5
