# @package _global_
# Helios's stage_2_init.
defaults: [pyramid, /published: flow, override /data: folder, _self_]

name: pyramid_14b
seed: 45
weights: BestWishYsh/Helios-Base
lora: {rank: 256}
regime:
  transformer: {optim: {lr: 1e-4, warmup: 1000}}
  sampler: {steps: [20, 20, 20]}
  items: [1, 2, 1]
