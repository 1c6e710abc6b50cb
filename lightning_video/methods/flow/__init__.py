"""Flow matching on clips: plain Wan, history and pyramid training."""
