# Events in <run>/tensorboard. It is under a name, so that logger=[wandb,tensorboard] keeps both.
tensorboard:
  _target_: lightning_video.engine.TensorBoardLogger
