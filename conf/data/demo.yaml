_target_: lightning_video.data.DemoWorld
clips: 240
chunks: 4
validation_clips: 96
varied: 0.0
batch_size: 12
validation_batch_size: 24
workers: 0
cache: null  # ~/.cache/lightning_video
