# @package _global_
# What the experiments on a published Wan or Helios model share.
trainer: {precision: bf16-mixed}
text:
  negative: ${wan_negative:${from_weights:text.negative,''}}  # the weights' own, or that of diffusers' examples
