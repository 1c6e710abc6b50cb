# `prepare` without +experiment: the cache of the history experiment, for any codec and text encoder.
# output_dir is where the report goes (runs/prepare/<time>), and dry_run=true stops after it.
defaults:
  - config
  - _self_
  - override regime: history
  - override model: helios_tiny
  - override codec: starter
  - override text: starter
  - override data: folder

weights: null  # a model, whose codec and text encoder are then used
lora: null
