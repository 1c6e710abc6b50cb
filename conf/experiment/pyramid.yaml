# @package _global_
# Teach a history model to denoise coarse to fine.
defaults:
  - override /regime: pyramid
  - override /model: helios_tiny
  - override /codec: starter
  - override /text: starter
  - override /data: demo

name: pyramid
steps: 1000
weights: starter:history
lora: null
regime:
  transformer:
    optim: {lr: 2e-3, decay: {start: 400, end: 1000}}
