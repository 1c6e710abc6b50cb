_target_: lightning_video.data.PhotoWorld
clips: 600
chunks: 3
size: [64, 64]
whole: 0.0
validation_clips: 24
batch_size: 8
validation_batch_size: 8
workers: 0
cache: null  # ~/.cache/lightning_video
