# Name the files of one or more tasks: +data.uniform.path=train.hdf5 +data.uniform.split_path=split.json
_target_: lightning_video.data.PhyWorld
size: 32
mirror: 0.5           # the share of training clips
validation_clips: 64  # the first so many of each split, in distribution and again out of it; null for all
batch_size: 2
validation_batch_size: 8
workers: 0
