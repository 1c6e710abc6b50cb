defaults:
  - _flow
  - _self_

_target_: lightning_video.regimes.PyramidRegime
schedule: {weighting: uniform}
sampler:
  pyramid: {stages: 3}
  steps: [6, 6, 6]
  guidance: 2.0
  solver: euler
  shift: null
  count: stock
  zero_star: null
items: [1, 1, 1]
packed: false
one_item: false
