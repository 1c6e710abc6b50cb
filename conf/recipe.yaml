# `prepare recipe=<yaml>`: translate a recipe of Helios's own trainer into an experiment.
defaults:
  - _command
  - _self_

recipe: ???
overlay: null  # a second file, such as correct.yaml, whose settings take precedence
output: ???    # a new file in a folder named experiment
