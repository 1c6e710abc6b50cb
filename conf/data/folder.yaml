_target_: lightning_video.data.VideoFolder
path: ???        # a folder of clips with .txt captions, or a Helios manifest
size: 64         # a side, or [height, width]
fps: null        # the median rate of the clips
validation: 0.1  # share of chunks held out
batch_size: 8
validation_batch_size: 8
workers: 0
cache: null      # ~/.cache/lightning_video
