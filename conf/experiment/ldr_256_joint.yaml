# @package _global_
# All five tasks in one model, at 256x256.
defaults:
  - ldr_256
  - override /data: physics_joint
  - _self_

name: ldr_256_joint
steps: 20000
