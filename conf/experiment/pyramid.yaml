# @package _global_
# Teach a history model to denoise coarse to fine.
defaults:
  - override /regime: pyramid
  - override /model: helios_tiny
  - override /codec: starter
  - override /text: starter
  - override /data: demo

name: pyramid
steps: 500
weights: starter:history
lora: null
