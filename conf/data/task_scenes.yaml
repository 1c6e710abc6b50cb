_target_: lightning_video.data.TaskMix
tasks:  # turn one off with data.tasks.<name>=null
  video_cls:
    kind: classification
    scenes: {label: [shape, motion], validation: 512}
    video: {count: 3, stride: 7}
    sampling_weight: 3
  image_cls:
    kind: classification
    scenes: {label: [colour, shape], validation: 512}
    mixup: {probability: 0.25}
    sampling_weight: 1
  retrieval:
    kind: retrieval
    scenes: {validation: 512}
    video: {count: 3, stride: 7}
    sampling_weight: 3
    loss_weight: 0.5
  caption:
    kind: caption
    scenes: {validation: 512}
    video: {count: 3, stride: 7}
    sampling_weight: 2
  vqa:
    kind: vqa
    scenes: {validation: 512}
    video: {count: 3, stride: 7}
    sampling_weight: 1.5
  mlm:
    kind: masked_lm
    scenes: {validation: 512}
    length: 13
    sampling_weight: 0.5
    loss_weight: 0.5
mix: weighted
batch_size: 32
validation_batch_size: 128
workers: 0
