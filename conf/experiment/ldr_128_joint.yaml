# @package _global_
# All five tasks in one model, at 128x128.
defaults:
  - ldr_128
  - override /data: physics_joint
  - _self_

name: ldr_128_joint
steps: 20000
