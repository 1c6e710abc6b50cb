defaults: [scm, _critic, _self_]

_target_: lightning_video.regimes.RCMRegime
ratio: 3
dmd_weight: null
shift: 5.0
simulation_angles: null
