defaults:
  - _command
  - _self_

run: ???          # a run directory, or starter:<name>
output_dir: null  # <run>/export
format: diffusers
trust: false      # let the run's config name code from outside this package
