defaults:
  - _command
  - _self_

run: ???           # a run directory, or starter:<name>
output_dir: null   # <run>/export, or <run>/export_<format>
format: diffusers  # the whole model; or a LoRA run's adapter, as lora or comfyui
ema: null          # false takes the last trained weights; by default their moving average, if the run keeps one
trust: false       # let the run's config name code from outside this package
