defaults:
  - _flow
  - _self_

_target_: lightning_video.regimes.HistoryRegime
schedule: {weighting: logit_normal, shift: 3.0, noise_range: null}
sampler:
  steps: 20
  guidance: 2.0
  solver: ${from_weights:scheduler.solver,unipc}
  shift: ${from_weights:scheduler.shift,3.0}
  solver_settings: ${from_weights:scheduler.solver_settings,null}
bare: 0.08
history: true
recycling: null
experts: both  # of Wan 2.2 A14B: high or low trains only that one
image_encoder: ${from_weights:image_encoder,null}
text_only: null
