defaults:
  - physics
  - _self_

tasks: [uniform, parabola, collision, bouncing, looming]
