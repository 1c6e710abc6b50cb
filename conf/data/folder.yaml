_target_: lightning_video.data.VideoFolder
path: null       # a folder of clips with .txt captions, or a manifest
sources: null    # in place of path: {name: {path: ..., size: ..., lengths: ..., repeats: ...}, ...}
# Size and rate are those of the run that `weights` names, if it trained on footage.
# The size is a side, for aspect buckets of that square's area; or [height, width]; or a list of those.
size: ${from_weights:data.size,64}
fps: ${from_weights:data.fps,null}  # null is the median rate of the clips
reductions: []   # such as [2, 4]: also train targets of half and quarter size, on full-size history
lengths: []      # use no more of a clip than the largest of these numbers of frames that it has
validation: null # share of chunks held out; null is 0.1, but a fine-tune trains on fewer than 20 clips whole
batch_size: 8
validation_batch_size: 8
workers: 0
cache: null      # ~/.cache/lightning_video
