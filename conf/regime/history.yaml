defaults:
  - _flow
  - _self_

_target_: lightning_video.regimes.HistoryRegime
schedule: {weighting: logit_normal, shift: 3.0}
sampler:
  steps: 20
  guidance: 2.0
  solver: ${from_weights:scheduler.solver,unipc}
  shift: ${from_weights:scheduler.shift,3.0}
  solver_settings: ${from_weights:scheduler.solver_settings,null}
bare: 0.08
history: true
recycling: null
