model_summary:
  _target_: lightning.pytorch.callbacks.ModelSummary
  max_depth: 1
