# @package _global_
# What the experiments on a published Wan or Helios model share.
trainer: {precision: bf16-mixed}
text:
  negative: ${wan_negative:}  # that of diffusers' examples
