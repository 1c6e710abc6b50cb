# @package _global_
# Helios's stage_1_post: a fresh LoRA on the result, at a lower rate.
defaults: [history_14b, _self_]

name: history_post_14b
seed: 44
weights: BestWishYsh/Helios-Base/transformer_init
regime:
  transformer: {optim: {lr: 3e-5}}
