# @package _global_
# The same eight tasks, with a mixture of experts in every second block.
defaults:
  - perceiver

name: perceiver_experts
model:
  experts: {count: 4, top_k: 2, routing: attribute, location: odd, noise: normal}
