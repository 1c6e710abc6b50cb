# @package _global_
# Helios's stage_3_ode, on a file of prompts.
defaults: [ode, /published: student, override /data: prompts, _self_]

name: ode_14b
seed: 47
weights: BestWishYsh/Helios-Mid
regime:
  ode_teacher: {frozen_dtype: bfloat16}
  sampler: {amplify: true}
  ode:
    weight: 80.0
    chunks: 3
    pairs: {chunks: 5, steps: 20, guidance: 5.0, variants: 1}
