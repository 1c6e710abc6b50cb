defaults:
  - _command
  - _self_

run: ???      # a run directory, or starter:<name>
prompt: null
input: null   # a picture, clip or frame folder to continue; for an autoencoder, to reconstruct
mask: null    # for removal: a picture, frame folder or video in which the object is white
frames: null  # four chunks
seed: 0
output: null  # a video file, or a folder for PNG frames; generated.mp4 by default
trust: false  # let the run's config name code from outside this package
