# @package _global_
# Fine-tune any Wan model with LoRA on your own clips. Size, rate, shift and conditioning follow from `weights`.
defaults:
  - history
  - /published: wan
  - override /data: folder
  - _self_

name: wan
steps: 1000
weights: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
lora: {rank: 16, targets: [blocks], weights: null}
export_every: ${if_set:${regime.transformer.lora},250}
samples: {every: 250}
trainer: {limit_val_batches: 64}  # so that a validation takes minutes
data:
  size: ${from_weights:model.size,[[480,832],[832,480],[624,624]]}
  fps: ${from_weights:model.fps,16}
  batch_size: 1
  validation_batch_size: 1
regime:
  history: false
  window:
    # Latent frames: the model's published length, such as 21 for Wan 2.1's 81 frames. Shorter clips train whole.
    chunk: ${of_resumed:regime.window.chunk,${from_weights:model.chunk,${from_weights:window.chunk,9}}}
  dropout: null
  corruption: null
  saturation: null
  bare: 0.0
  schedule: {shift: '${from_weights:model.shift,${from_weights:scheduler.shift,3.0}}'}
  sampler:
    steps: ${from_weights:model.steps,30}
    guidance: ${from_weights:model.guidance,5.0}
    guidance_low: ${from_weights:model.guidance_low,null}
  transformer:
    optim: {lr: 1e-4, decay: null}
    recompute: auto
    frozen_dtype: ${first_set:${if_set:${lora},bfloat16},float32}
    offload: ${offloads:}  # true for two experts, unless a strategy shards them
