# @package _global_
# What the consistency methods share at Wan 1.3B's size: 81 frames at 480p from prompts, for one 80 GB GPU.
defaults: [wan, _self_]

weights: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
validate_every: 500
keep_best: {metric: val/teacher_gap, mode: min}
trainer: {limit_val_batches: 4}  # the teacher samples from each held-out prompt
data:
  size: ${from_weights:model.one_size,[480,832]}
  fps: ${from_weights:model.fps,16}
  batch_size: 1
  validation_batch_size: 1
regime:
  window:
    chunk: ${from_weights:model.chunk,${from_weights:window.chunk,21}}
  student:
    optim: {lr: 2e-6, betas: [0.0, 0.999], weight_decay: 0.01, clip: null, warmup: 100, decay: null}
    recompute: true
    frozen_dtype: ${first_set:${if_set:${lora},bfloat16},float32}
  teacher: {frozen_dtype: bfloat16}
  validation_steps: []
