"""Thin subclasses of Lightning's strategies. Each is the same code on GPUs and on CPU ranks."""
