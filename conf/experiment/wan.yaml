# @package _global_
# Fine-tune a plain Wan model with LoRA on your own clips, without history. It needs a GPU and a download.
defaults:
  - history
  - override /data: folder
  - _self_

name: wan
steps: 1000
weights: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
lora: {rank: 16}
data:
  size: [480, 832]
  fps: 16
  batch_size: 1
  validation_batch_size: 1
regime:
  history: false
  window: {chunk: 9}  # latent frames: clips of 33 frames
  dropout: null
  corruption: null
  saturation: null
  bare: 0.0
  sampler: {steps: 30, guidance: 5.0}
  transformer:
    optim: {lr: 1e-4, decay: null}
    recompute: true
