defaults: [_any_backbone, _self_]

_target_: lightning_video.regimes.SCMRegime
student:
  optim: {decay: {end: 500}}
  ema: {_target_: lightning_video.options.PowerEma, width: 0.1}
scm: {mean: 0.7, std: 1.6, warmup: 50, derivative: exact}
