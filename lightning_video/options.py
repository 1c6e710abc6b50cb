"""Every option object. Users and the `_target_` keys of configs find them here, wherever they are defined."""

from lightning_video.data.physics import PhyWorldFiles
from lightning_video.engine.checkpoints import KeepBest
from lightning_video.engine.optim import Decay, Optim
from lightning_video.engine.role import Ema, Role
from lightning_video.models.codec import Codec, WanVae
from lightning_video.models.helios import Helios
from lightning_video.models.image_distance import PixelPyramid, ResNetPyramid, VggPyramid
from lightning_video.models.ldr import LDR
from lightning_video.models.lora import Lora
from lightning_video.models.text import TextEncoder
from lightning_video.ops.corruption import Blur, Corruption, Saturation
from lightning_video.ops.distill import AnnealedBeta, ScoreTime
from lightning_video.ops.flow import DynamicShift, FlowSchedule
from lightning_video.ops.gan import Gan, Penalty
from lightning_video.ops.history import HistoryDropout, HistoryWindow
from lightning_video.ops.pyramid import Pyramid
from lightning_video.ops.rollout import SelfRollout
from lightning_video.ops.samplers import FewStepSampler, FlowSampler, PyramidSampler

__all__ = [
    "LDR",
    "AnnealedBeta",
    "Blur",
    "Codec",
    "Corruption",
    "Decay",
    "DynamicShift",
    "Ema",
    "FewStepSampler",
    "FlowSampler",
    "FlowSchedule",
    "Gan",
    "Helios",
    "HistoryDropout",
    "HistoryWindow",
    "KeepBest",
    "Lora",
    "Optim",
    "Penalty",
    "PhyWorldFiles",
    "PixelPyramid",
    "Pyramid",
    "PyramidSampler",
    "ResNetPyramid",
    "Role",
    "Saturation",
    "ScoreTime",
    "SelfRollout",
    "TextEncoder",
    "VggPyramid",
    "WanVae",
]
