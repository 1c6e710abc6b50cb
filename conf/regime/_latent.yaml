# What the regimes that train on real history share.
defaults:
  - _frozen
  - _self_

dropout: {t2v: 0.15, i2v: 0.1, v2v: 0.2}
corruption: {probability: 0.7, short: 0.3, mid: 0.3, long: 0.3, per: frame, blur: null}
saturation: {probability: 0.2, low: 0.7, high: 1.3}
