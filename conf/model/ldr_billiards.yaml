# ldr_tiny, with a correction that can learn a wall.
defaults:
  - ldr_tiny
  - _self_

correction_gain: 6.0
bound: 0.1
