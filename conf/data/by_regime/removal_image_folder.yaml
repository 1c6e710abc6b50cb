# What `data=folder` means for image removal. `path` is JSONL annotations, a list of them, or a folder of pictures.
_target_: lightning_video.data.ImageFolder
masks: {preset: medium_512, size: null, area: [0.0, 1.0]}
data_type: RemovalDataset_v1_2
use_rand_mask: true
use_extra_fg_mask: null  # if there are foreground rows
extra_masks_path: null
batch_size: 16
validation: 0.1
