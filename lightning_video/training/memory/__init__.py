"""The dry run's estimate of memory, from steps on fake tensors."""
