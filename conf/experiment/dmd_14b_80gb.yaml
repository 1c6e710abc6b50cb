# @package _global_
# dmd_14b for one 80 GB GPU: float8 bases and smaller LoRAs.
defaults: [dmd_14b, _self_]

name: dmd_14b_80gb
lora: {rank: 128}
regime:
  student: {frozen_dtype: float8}
  critic: {lora: {rank: 128}, frozen_dtype: float8}
  teacher: {frozen_dtype: float8}
