"""Tensor maths: no weights and no I/O."""
