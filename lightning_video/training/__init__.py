"""One training run: its settings, its directory, its ranks and its Trainer."""
