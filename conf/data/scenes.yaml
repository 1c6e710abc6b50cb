_target_: lightning_video.data.MaskedScenes
world: discs      # or waves, whose holes interpolation fills better than a small model
clips: 600
chunks: 2
validation_clips: 48
background: 0.25  # share of clips with no object, which get random holes
foreground: 0.0   # share that teach drawing the object, which guidance needs
masks:
  shapes: {preset: medium_512}
  borrowed: 0.5
  still: 0.5
  speed: 3.0
batch_size: 16
validation_batch_size: 16
workers: 0
cache: null       # ~/.cache/lightning_video
