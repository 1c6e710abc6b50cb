# @package _global_
# A LoRA for both experts of Wan 2.2 A14B, on one 24 GB GPU.
defaults: [wan, _self_]

name: wan_a14b
weights: Wan-AI/Wan2.2-T2V-A14B-Diffusers
