# @package _global_
# Helios's ODE and DMD recipes.
defaults: [helios, _self_]

checkpoint_every: 250
trainer: {limit_val_batches: 2}  # the teacher samples from each held-out prompt
lora: {rank: 256, targets: [all-linear, patch_short, patch_mid, patch_long]}
regime:
  student:
    optim: {lr: 2e-6, betas: [0.0, 0.999], weight_decay: 1e-3, clip: 10.0, warmup: 0, decay: null}
    ema: {decay: 0.99, start: 250}
    recompute: true
    frozen_dtype: bfloat16
  # Helios trains with count=stage. With stock's count, a diffusers export samples as it was trained.
  sampler: {steps: [2, 2, 2], shift: {kind: linear}}
