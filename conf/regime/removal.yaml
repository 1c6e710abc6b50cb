_target_: lightning_video.regimes.RemovalRegime
transformer:
  model: ${if_null:${weights},${model}}
  weights: ${weights}
  lora: ${lora}
  optim:
    kind: muon
    lr: 4e-3
    betas: [0.9, 0.99]
    weight_decay: 0.0
    clip: 1.0
    warmup: 30
    decay: {start: 400, end: 1500}
  ema: null
  recompute: false
codec: ${codec}
teacher: "${if_set:${teacher},{weights:${teacher}}}"
distillation: "${if_set:${teacher},${distillation}}"
perceptual: null
task_weight: 1.0
window: {chunk: 3, long: 4, mid: 2, short: 1}
overlap: null  # for Wan, in place of history: filled frames that each chunk begins with
dropout: null
corruption: {probability: 0.7, short: 0.3, mid: 0.3, long: 0.3, per: frame, blur: null}
schedule: {weighting: uniform, shift: 3.0}
sampler: {steps: 4, guidance: 1.0, solver: euler, shift: 3.0}
paste: {kind: feather, dilation: 2, closing: 0, compensate: false}  # 2 pixels suit a frame of 64
num_embeddings: 20
hole_weight: 2.0
sees_source: false
accumulate: 1
