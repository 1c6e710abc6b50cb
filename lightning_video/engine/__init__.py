"""Roles, optimizers, strategies, stepping, checkpoints and reports: what runs a regime."""

from lightning_video.engine.strategies.ddp import DDP
from lightning_video.engine.strategies.deepspeed import DeepSpeed
from lightning_video.engine.strategies.fsdp import FSDP
from lightning_video.engine.trackers import TensorBoardLogger, WandbLogger

__all__ = ["DDP", "FSDP", "DeepSpeed", "TensorBoardLogger", "WandbLogger"]
