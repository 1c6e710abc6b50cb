# @package _global_
# Moebius's recipe at its published size. Give data.path, and for distillation a teacher.
defaults:
  - removal_image
  - override /model: moebius_226m
  - override /data: folder
  - _self_

name: removal_image_226m
steps: 200000
checkpoint_every: 3000
validate_every: 3000
trainer:
  precision: bf16-mixed
  limit_val_batches: 64
codec:
  weights: ${from_weights:codec.weights,hustvl/PixelHacker}
data:
  size: 512
  batch_size: 2
  validation_batch_size: 2
  workers: 8
regime:
  student:
    optim: {lr: 1e-4, weight_decay: 0.1, warmup: 0, decay: null}
    recompute: true
  schedule: {prediction: noise, logit_normal: true, min_timestep: 0, offset: 0.0357}
  sampler: {steps: 20, guidance: 2.5}
  paste: {dilation: 8}
  latent_mask: nearest
  task_weight: 0.5
  perceptual: {weight: 0.5}
