defaults:
  - _command
  - _self_

run: ???      # a run directory, or starter:<name>
prompt: null
input: null   # a picture, clip or frame folder to continue; for an autoencoder, to reconstruct
mask: null    # for removal: a picture, frame folder or video in which the object is white
frames: null  # four chunks
seed: 0
shard: null   # for ldr: with row, the clip of a PhyWorld file
row: null
view: null    # for ldr: comparison gives truth | error | prediction
keypoints: null  # for ldr: true draws them
size: null    # for ldr: the side of the pictures that are written
output: null  # a video file, or a folder for PNG frames; generated.mp4 by default
trust: false  # let the run's config name code from outside this package
