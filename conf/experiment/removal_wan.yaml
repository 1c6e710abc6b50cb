# @package _global_
# Teach Wan 2.1 (1.3B) removal on your own clips, with a LoRA. It needs a GPU, and data.path.
defaults:
  - override /regime: removal
  - override /codec: starter
  - override /data: folder

name: removal_wan
steps: 10000
validate_every: 1000
weights: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
lora: {rank: 128}
teacher: null  # a removal run to distil from
data:
  size: [480, 832]
  fps: 16
  batch_size: 1
  validation_batch_size: 1
  workers: 4
trainer:
  precision: bf16-mixed
  limit_val_batches: 8
regime:
  transformer:
    model: null
    optim: {kind: adamw, lr: 1e-4, weight_decay: 1e-4, warmup: 200, decay: {start: 5000, end: 10000}}
    recompute: true
    frozen_dtype: bfloat16
  window: {chunk: 9}  # latent frames: chunks of 33 frames
  overlap: 5
  corruption: null
  schedule: {weighting: logit_normal}
  sampler: {steps: 20, solver: unipc}
  paste: {dilation: 8}
  accumulate: 8
