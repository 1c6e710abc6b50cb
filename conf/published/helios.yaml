# @package _global_
# What Helios's seven recipes share. None has run here at this size.
steps: 1000000
validate_every: 500
trainer: {precision: bf16-mixed}
data: {size: [384, 640], batch_size: 1, validation_batch_size: 1}
text:
  negative: >-
    Bright tones, overexposed, static, blurred details, subtitles, style, works, paintings, images, static, overall
    gray, worst quality, low quality, JPEG compression residue, ugly, incomplete, extra fingers, poorly drawn hands,
    poorly drawn faces, deformed, disfigured, misshapen limbs, fused fingers, still picture, messy background, three
    legs, many people in the background, walking backwards
