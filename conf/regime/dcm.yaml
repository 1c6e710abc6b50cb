defaults: [_any_backbone, _self_]

_target_: lightning_video.regimes.DCMRegime
student: {optim: {decay: {end: 800}}, ema: {decay: 0.95}}
form: angle
levels: 12
teacher_steps: 1
shift: 5.0
