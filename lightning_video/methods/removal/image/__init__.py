"""Removal with Moebius's U-Net."""
