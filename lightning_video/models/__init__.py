"""Wrappers around the stock diffusers, transformers and peft classes."""
