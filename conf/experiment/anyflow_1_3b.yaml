# @package _global_
# AnyFlow on Wan 1.3B, with the published settings: 6000 steps of stage 1, and 1200 of stage 2.
defaults: [anyflow, /published: consistency, override /data: prompts, _self_]

name: anyflow_1_3b
steps: 7200
lora: {rank: 256, targets: [attn1, ffn, time_embedder, delta_embedder]}
regime:
  student:
    # The rate drops to 2e-6 as stage 2 begins.
    optim: {lr: 5e-5, betas: [0.9, 0.95], clip: 1.0, warmup: 1000, decay: {start: 5999, end: 6000, floor: 0.04}}
    ema: {decay: 0.99}
  critic:
    optim: {lr: 2e-6, betas: [0.9, 0.95], clip: 1.0}
    recompute: true
    frozen_dtype: ${regime.student.frozen_dtype}
  guidance: 3.0
  teacher_guidance: 3.0
  dmd_start: 6000
  accumulate: 32
