# What the three stages of a token transformer share.
transformer:
  model: ${if_null:${weights},${model}}
  weights: ${weights}
  optim:
    kind: muon
    lr: 5e-3
    betas: [0.9, 0.95]
    weight_decay: 0.0
    clip: 1.0
    warmup: 30
    decay: null
  ema: null
  recompute: false
codec: ${codec}
text: ${text}
sampler: {top_k: 12, temperature: 1.05, clusters: null, guidance: null, text_boost: 1.4, suffix: ''}
caption_dropout: 0.1
dropout: 0.0
accumulate: 1
