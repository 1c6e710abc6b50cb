defaults:
  - perceiver_base

layers: 24
width: 1024
heads: 16
