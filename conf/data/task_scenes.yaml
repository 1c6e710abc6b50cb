_target_: lightning_video.data.TaskMix
tasks:  # turn one off with data.tasks.<name>=null
  video_cls:
    kind: classification
    scenes: {label: [shape, motion], validation: 512}
    video: {count: 3, stride: 7}
    sampling_weight: 3
  # Where the shape starts and ends. These two teach the encoder place and time, from which it then learns direction.
  columns:
    kind: classification
    scenes: {label: [start_x, end_x], validation: 512}
    video: {count: 3, stride: 7}
    sampling_weight: 1.5
  rows:
    kind: classification
    scenes: {label: [start_y, end_y], validation: 512}
    video: {count: 3, stride: 7}
    sampling_weight: 1.5
  image_cls:
    kind: classification
    scenes: {label: [colour, shape], validation: 512}
    mixup: {probability: 0.25}
    sampling_weight: 0.6
  retrieval:
    kind: retrieval
    scenes: {validation: 512}
    video: {count: 3, stride: 7}
    sampling_weight: 1.5
    loss_weight: 0.5
  caption:
    kind: caption
    scenes: {validation: 512}
    video: {count: 3, stride: 7}
    sampling_weight: 1
  vqa:
    kind: vqa
    scenes: {validation: 512}
    video: {count: 3, stride: 7}
    sampling_weight: 1
  mlm:
    kind: masked_lm
    scenes: {validation: 512}
    length: 13
    sampling_weight: 0.2
    loss_weight: 0.5
mix: weighted
batch_size: 64
validation_batch_size: 128
workers: 0
