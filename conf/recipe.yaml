# `prepare recipe=<file>`: translate another trainer's file into an experiment.
# It takes a .yaml recipe of Helios's own trainer, or the .toml data set of musubi-tuner or diffusion-pipe.
defaults:
  - _command
  - _self_

recipe: ???
overlay: null  # a second Helios recipe, such as correct.yaml, whose settings take precedence
output: null   # a new file in a folder named experiment; my_conf/experiment/<the recipe's name>.yaml
