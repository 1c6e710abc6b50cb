"""Pipelines and LoRA files that stock tools sample as we do."""
