"""LTX-2, on diffusers' `LTX2VideoTransformer3DModel`. Only its video is trained and sampled."""
