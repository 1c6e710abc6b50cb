"""Wan, on diffusers' `WanTransformer3DModel`."""
