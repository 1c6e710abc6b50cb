_target_: lightning_video.options.LDR
keypoints: 4
grid: 16
groups: 4
encoder_widths: [8, 16, 16, 24, 24, 32, 32]
correction_width: 32
correction_gain: 1.0
bound: 0.5
kappa: 0.15
blend_down: [16, 32]
blend_up: [16, 8]
generator_widths: [8, 16, 32]
residual_blocks: 1
