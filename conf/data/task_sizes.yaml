# A task that the starter has not met, with few labelled clips: is the shape small or large?
_target_: lightning_video.data.TaskMix
tasks:
  size:
    kind: classification
    scenes: {label: [size], count: 256, validation: 512, demo: 0.0}
    video: {count: 3, stride: 7}
batch_size: 32
validation_batch_size: 128
workers: 0
