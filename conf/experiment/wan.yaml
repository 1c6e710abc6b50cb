# @package _global_
# Fine-tune a plain Wan model with LoRA on your own clips, without history. It needs a GPU and a download.
defaults:
  - history
  - /published: wan
  - override /data: folder
  - _self_

name: wan
steps: 1000
weights: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
lora: {rank: 16, targets: [blocks]}
trainer: {limit_val_batches: 64}  # so that a validation takes minutes
data:
  size: [[480, 832], [832, 480], [624, 624]]
  fps: ${from_weights:data.fps,16}
  batch_size: 1
  validation_batch_size: 1
regime:
  history: false
  window:
    chunk: ${from_weights:window.chunk,9}  # latent frames: clips of 33 frames
  dropout: null
  corruption: null
  saturation: null
  bare: 0.0
  schedule: {shift: '${from_weights:scheduler.shift,3.0}'}
  sampler: {steps: 30, guidance: 5.0}
  transformer:
    optim: {lr: 1e-4, decay: null}
    recompute: true
    frozen_dtype: bfloat16
