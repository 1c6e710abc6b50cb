# @package _global_
# Helios's stage_2_post.
defaults: [pyramid_14b, _self_]

name: pyramid_post_14b
seed: 46
weights: BestWishYsh/Helios-Mid/transformer_init
lora: {targets: [all-linear, patch_embedding, patch_short, patch_mid, patch_long]}
regime:
  transformer: {optim: {lr: 3e-5, warmup: 500}}
  items: [1, 1, 1]
