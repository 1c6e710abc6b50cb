"""Tensors in files, and LoRA on top of them."""
