# What `data=folder` means for video removal. `path` is a folder of videos, or JSONL annotations.
_target_: lightning_video.data.MaskedVideos
masks:       # the holes of background rows
  shapes: {preset: medium_512}
  borrowed: 0.5
  still: 0.5
  speed: 3.0
versions: 4  # sets of holes for each clip
validation: 0.1
