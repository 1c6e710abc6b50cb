defaults: [scm, _critic, _self_]

_target_: lightning_video.regimes.RCMRegime
student:
  optim: {lr: 2e-4, decay: {start: 100, end: 234, floor: 0.1}}
scm: {warmup: 100}
ratio: 3
dmd_weight: null
shift: 5.0
simulation_angles: null
