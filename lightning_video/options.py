"""Every option object. Users and the `_target_` keys of configs find them here, wherever they are defined."""

from lightning_video.engine.checkpoints import KeepBest
from lightning_video.engine.optim import Decay, Optim
from lightning_video.engine.role import Ema, Role
from lightning_video.models.codec import Codec, WanVae
from lightning_video.models.helios import Helios
from lightning_video.models.lora import Lora
from lightning_video.models.text import TextEncoder
from lightning_video.models.unets import Moebius, StockUNet
from lightning_video.ops.corruption import Blur, Corruption, Saturation
from lightning_video.ops.diffusion import Ddim, NoiseSchedule
from lightning_video.ops.distill import AnnealedBeta, ScoreTime
from lightning_video.ops.flow import DynamicShift, FlowSchedule
from lightning_video.ops.gan import Gan, Penalty
from lightning_video.ops.history import HistoryDropout, HistoryWindow
from lightning_video.ops.holes import MovingMasks
from lightning_video.ops.paste import Paste
from lightning_video.ops.pyramid import Pyramid
from lightning_video.ops.random_masks import RandomMasks
from lightning_video.ops.rollout import SelfRollout
from lightning_video.ops.samplers import FewStepSampler, FlowSampler, PyramidSampler
from lightning_video.ops.teaching import Distillation, FeatureTaps, Perceptual

__all__ = [
    "AnnealedBeta",
    "Blur",
    "Codec",
    "Corruption",
    "Ddim",
    "Decay",
    "Distillation",
    "DynamicShift",
    "Ema",
    "FeatureTaps",
    "FewStepSampler",
    "FlowSampler",
    "FlowSchedule",
    "Gan",
    "Helios",
    "HistoryDropout",
    "HistoryWindow",
    "KeepBest",
    "Lora",
    "Moebius",
    "MovingMasks",
    "NoiseSchedule",
    "Optim",
    "Paste",
    "Penalty",
    "Perceptual",
    "Pyramid",
    "PyramidSampler",
    "RandomMasks",
    "Role",
    "Saturation",
    "ScoreTime",
    "SelfRollout",
    "StockUNet",
    "TextEncoder",
    "WanVae",
]
