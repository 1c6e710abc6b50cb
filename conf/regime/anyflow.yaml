defaults: [_consistency, _critic, _self_]

_target_: lightning_video.regimes.AnyFlowRegime
student: {optim: {decay: {start: 100, floor: 0.05}}, ema: {decay: 0.95}}
sampler: {steps: 4, shift: 5.0}
guidance: 2.0
step: 0.005
caption_dropout: 0.1
dmd_start: 200
dmd_weight: 1.0
rollout_steps: [2, 4, 8, 16, 50]
validation_steps: [1, 2, 16]
