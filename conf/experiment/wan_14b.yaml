# @package _global_
# A LoRA for Wan 2.1 14B, on one 24 GB GPU.
defaults: [wan, _self_]

name: wan_14b
weights: Wan-AI/Wan2.1-T2V-14B-Diffusers
regime:
  transformer: {offload: true}  # the frozen blocks stay in host memory
