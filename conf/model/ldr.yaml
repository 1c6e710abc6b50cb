# The published size: 4,093,337 parameters.
_target_: lightning_video.options.LDR
keypoints: 16
grid: 64
groups: 8
encoder_widths: [32, 64, 64, 96, 96, 128, 128]
correction_width: 256
bound: 0.5
kappa: 0.15
blend_down: [64, 128, 256, 256]
blend_up: [256, 128, 64, 32]
generator_widths: [32, 64, 128]
residual_blocks: 3
