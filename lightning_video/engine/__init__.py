"""Roles, optimizers, strategies, stepping, checkpoints and reports: what runs a regime."""

from lightning_video.engine.callbacks.trackers import TensorBoardLogger, WandbLogger
from lightning_video.engine.strategies.ddp import DDP
from lightning_video.engine.strategies.deepspeed import DeepSpeed
from lightning_video.engine.strategies.fsdp import FSDP

__all__ = ["DDP", "FSDP", "DeepSpeed", "TensorBoardLogger", "WandbLogger"]
