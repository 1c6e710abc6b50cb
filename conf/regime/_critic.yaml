critic:
  weights: ${teacher}
  base_loras: ${first_set:${base_loras},${from_weights:teacher.base_loras,null}}
  lora: ${lora}
  optim: {lr: 3e-4, betas: [0.0, 0.999], weight_decay: 0.0, clip: null, warmup: 0, decay: null}
  recompute: false
