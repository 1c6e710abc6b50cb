# @package _global_
# A LoRA for Wan 2.2 TI2V-5B, on one 24 GB GPU.
defaults: [wan, _self_]

name: wan_5b
weights: Wan-AI/Wan2.2-TI2V-5B-Diffusers
