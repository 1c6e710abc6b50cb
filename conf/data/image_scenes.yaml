_target_: lightning_video.data.ImageScenes
world: discs  # or waves, whose holes interpolation fills better than a small model
foreground: 0.0625
masks: {preset: medium_512, size: null, area: [0.0, 0.2]}
validation_scenes: 192
batch_size: 16
validation_batch_size: 48
workers: 0
