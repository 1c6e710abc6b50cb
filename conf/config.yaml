defaults:
  - _self_
  - regime: null
  - model: null
  - codec: null
  - text: null
  - data: null
  - optional data/by_regime@data: ${regime}_${data}  # where a regime reads that source in its own way
  - strategy: auto
  - logger: csv
  - callbacks: null
  - _command

name: run             # of the folder under runs/
seed: 0               # of data order, noise and random starts
steps: 1000           # 0 scores and saves the starting weights
epochs: null          # passes over the data, in place of steps
checkpoint_every: 500 # steps
keep_last: 2          # checkpoints; null keeps all
keep_best: null       # such as {metric: val/loss, mode: min}
validate_every: null  # besides the start and the end
export_every: null    # steps between LoRA files, in <run>/loras
output_dir: null      # runs/<name>/<time>
resume: null          # a run directory
dry_run: false        # check the settings, predict the memory, and stop
device_memory: null   # GB that a dry run has to fit; by default the GPU's
profile: false        # trace three steps into <run>/profile
tf32: false           # let a GPU round the inputs of fp32 matrix products
objective: null       # the score that is returned to a sweeper, such as val/loss
trust: false          # let a resumed run's config name code from outside this package
callbacks: {}         # Lightning's, by name: callbacks=early_stopping, or +callbacks.<name>._target_=
base_loras: null      # LoRA files to train on top of, such as [style.safetensors:0.8]
regime: null
data: null
logger: null

samples:              # videos of your own prompts, in report.html; on once any of these is set
  prompts: null       # a list or a file; by default three of the captions
  every: null         # steps; besides the start and the end
  loras: null         # LoRA files to sample through, such as a few-step accelerator
  size: null          # these are the model's own by default
  frames: null
  steps: null
  guidance: null
  shift: null
  negative: null
  seed: 0

trainer:              # arguments of Lightning's Trainer; add others with +trainer.<name>=
  accelerator: auto   # a CUDA GPU if there is one, else the CPU
  devices: 1          # on each node
  num_nodes: 1
  precision: 32-true
  log_every_n_steps: 10

hydra:
  sweep:
    dir: ${first_set:${output_dir},runs/${name}/${now:%Y-%m-%d_%H-%M-%S}}
    subdir: ${hydra.job.num}
  callbacks:
    sweep: {_target_: lightning_video.cli.sweep.Beginning}
