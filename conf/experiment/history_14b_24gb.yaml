# @package _global_
# history_14b for one 24 GB GPU: the frozen blocks stay in host memory.
# The text encoder may not fit such a card; if so, first run `prepare` with trainer.accelerator=cpu.
defaults: [history_14b, _self_]

name: history_14b_24gb
data: {batch_size: 1}
regime:
  transformer: {offload: true}
  accumulate: 2
