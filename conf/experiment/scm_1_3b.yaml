# @package _global_
# sCM on Wan 1.3B, with the settings of rCM.
defaults: [scm, /published: consistency, override /data: prompts, _self_]

name: scm_1_3b
steps: 10000
tf32: true  # attention's derivative is in fp32, on values that are already rounded to bf16
regime:
  teacher_guidance: 4.0
  scm: {warmup: 1000}
