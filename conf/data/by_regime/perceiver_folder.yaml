# What `data=folder` means for understanding: the tasks `retrieval` and `caption`.
_target_: lightning_video.data.TaskFolder
size: null    # the encoder's own; with another, the encoder's positions are adapted
frames: null  # in a view; by default as many as the encoder takes
fps: 4.0      # the rate at which they are taken
mix: weighted
validation: 0.1
