defaults: [_any_backbone, _self_]

_target_: lightning_video.regimes.SCMRegime
scm: {mean: 0.7, std: 1.6, warmup: 50, derivative: exact}
