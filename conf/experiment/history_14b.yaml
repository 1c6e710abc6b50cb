# @package _global_
# Helios's stage_1_init: teach Wan 14B to use history.
defaults: [history, /published: flow, override /data: folder, _self_]

name: history_14b
seed: 43
weights: Wan-AI/Wan2.1-T2V-14B-Diffusers
lora: {rank: 128, targets: [all-linear, patch_embedding], full: [patch_short, patch_mid, patch_long]}
data: {batch_size: 2}
regime:
  transformer: {optim: {lr: 5e-5}}
  sampler: {steps: 50}
  bare: 0.0
