"""What a run adds to the Trainer: checkpoints, signals, reports and loggers."""
