# @package _global_
# What Helios's seven recipes share. None has run here at this size.
defaults: [wan, _self_]

steps: 1000000
validate_every: 500
trainer: {limit_val_batches: 32}  # so that a validation takes minutes
data: {size: [384, 640], batch_size: 1, validation_batch_size: 1}
