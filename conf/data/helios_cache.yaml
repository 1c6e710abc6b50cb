_target_: lightning_video.data.HeliosCache
path: null         # a folder of the latents that Helios's own script encoded
sources: null      # in place of path: {name: {path: ..., weight: ...}, ...}
size: null         # keep only this [height, width]
fps: 24
least_frames: 121
validation: 0.1    # share of chunks held out
batch_size: 1
validation_batch_size: 1
workers: 0
cache: null        # for the negative prompt
