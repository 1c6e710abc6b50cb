defaults:
  - physics
  - _self_

tasks: [billiards]
recolour: 0.8
validation_clips: 32
