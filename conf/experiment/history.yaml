# @package _global_
# Fine-tune the starter teacher, which generates chunk by chunk.
defaults:
  - override /regime: history
  - override /model: helios_tiny
  - override /codec: starter
  - override /text: starter
  - override /data: demo

name: history
steps: 500
weights: starter:history
lora: null
