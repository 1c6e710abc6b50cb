# @package _global_
# The first recipe on Wan 1.3B, for one GPU.
defaults: [history_14b, _self_]

name: history_1_3b
steps: 5000
weights: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
lora: {rank: 32}
data: {batch_size: 1}
regime:
  transformer: {optim: {lr: 1e-4}}
