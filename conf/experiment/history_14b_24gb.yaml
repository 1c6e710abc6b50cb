# @package _global_
# history_14b for one 24 GB GPU: a float8 base and a smaller LoRA.
defaults: [history_14b, _self_]

name: history_14b_24gb
lora: {rank: 16}
data: {batch_size: 1}
regime:
  transformer: {frozen_dtype: float8}
  accumulate: 2
