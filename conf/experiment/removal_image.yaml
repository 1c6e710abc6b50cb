# @package _global_
# Train a small LλMI U-Net from random weights to remove objects from pictures. This is how its starter is made.
defaults:
  - override /regime: removal_image
  - override /model: moebius_tiny
  - override /codec: starter
  - override /data: image_scenes

name: removal_image
steps: 2000
weights: null
teacher: null
lora: null
