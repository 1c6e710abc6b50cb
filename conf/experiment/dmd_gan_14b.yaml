# @package _global_
# Helios's stage_3_post_gan_version.
defaults: [dmd, /published: student, override /data: folder, _self_]

name: dmd_gan_14b
seed: 49
weights: BestWishYsh/Helios-Distilled/transformer_ode
teacher: BestWishYsh/Helios-Base
regime:
  student: {ema: {start: 750}}
  critic:
    lora: {rank: 256, targets: null}
    optim: {lr: 4e-7, weight_decay: 1e-3}
    recompute: true
    frozen_dtype: bfloat16
  teacher: {frozen_dtype: bfloat16}
  sampler: {amplify: true}
  teacher_sampler: {steps: 50, guidance: 5.0, shift: {kind: exponential}}
  teacher_guidance: 3.0
  student_time: {beta: {steps: 500}}
  score_shift: {kind: linear}
  dropout: {t2v: 0.4, i2v: 0.0, v2v: 0.5}
  corruption: {probability: 0.9, short: 0.33333333333333, mid: 0.33333333333333, long: 0.33333333333333, blur: {probability: 0.1}}
  saturation: {probability: 0.9, low: 0.3, high: 1.7}
  gan: {blocks: [5, 15, 25, 35], width: 768, start: 1000, crop: true}
