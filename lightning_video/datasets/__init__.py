"""Data modules, the readers of footage and captions, and the cache."""
