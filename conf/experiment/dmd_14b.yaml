# @package _global_
# Helios's stage_3_post, which has no GAN.
defaults: [dmd_gan_14b, _self_]

name: dmd_14b
regime:
  corruption: {blur: null}
  gan: null
