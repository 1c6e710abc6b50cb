"""Roles, optimizers, stepping, checkpoints and reports: what runs a regime."""

from lightning_video.engine.loggers import WandbLogger

__all__ = ["WandbLogger"]
