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
    decay: {start: 600, end: 2000}
  ema: null
  recompute: false
codec: ${codec}
teacher: "${if_set:${teacher},{weights:${teacher}}}"
distillation:  # with a teacher
  weight: 0.01
  features: {student: [2], teacher: [2], weights: null, kl_temperature: null}
  output: true
perceptual: null
task_weight: 1.0
adaptive: true
window:
  chunk: ${from_weights:window.chunk,3}
  long: ${from_weights:window.long,4}
  mid: ${from_weights:window.mid,2}
  short: ${from_weights:window.short,1}
overlap: null  # for Wan, in place of history: filled frames that each chunk begins with
dropout: null
corruption: {probability: 0.5, short: 0.15, mid: 0.15, long: 0.15, per: frame, blur: null}
schedule: {weighting: uniform, shift: 3.0}
sampler: {steps: 4, guidance: 1.0, solver: euler, shift: 3.0}
paste: {kind: feather, dilation: 2, closing: 0, compensate: false}  # 2 pixels suit a frame of 64
num_embeddings: 20
hole_weight: 2.0
sees_source: false
accumulate: 1
