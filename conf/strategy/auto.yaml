# @package _global_
# One device, or DDP when there are several.
strategy: auto
