"""Every option object. Users and the `_target_` keys of configs find them here, wherever they are defined."""

from lightning_video.core.option import described, option
from lightning_video.data.physics import PhyWorldFiles
from lightning_video.engine.checkpoints import KeepBest
from lightning_video.engine.optim import Decay, Optim, Prodigy, Schedule
from lightning_video.engine.role import Ema, Role
from lightning_video.models.codec import Codec, VqVae, WanVae
from lightning_video.models.helios import Helios
from lightning_video.models.history_attention import HistoryAttention
from lightning_video.models.image_distance import PixelPyramid, ResNetPyramid, VggPyramid
from lightning_video.models.ldr import LDR
from lightning_video.models.lora import Lora
from lightning_video.models.recompute import Recompute
from lightning_video.models.text import TextEncoder
from lightning_video.models.token_codecs import TokenText
from lightning_video.models.token_transformer import TokenTransformer
from lightning_video.models.unets import Moebius, StockUNet
from lightning_video.ops.corruption import Blur, Corruption, InputCorruption, Saturation
from lightning_video.ops.diffusion import Ddim, NoiseSchedule
from lightning_video.ops.distill import AnnealedBeta, Decoupled, ScoreTime
from lightning_video.ops.few_step import FewStepSampler, StepListSampler
from lightning_video.ops.flow import DynamicShift, FlowSchedule
from lightning_video.ops.gan import Gan, Penalty
from lightning_video.ops.history import HistoryDropout, HistoryWindow
from lightning_video.ops.holes import MovingMasks
from lightning_video.ops.ode import OdeRegression, Pairs
from lightning_video.ops.paste import Paste
from lightning_video.ops.pyramid import Pyramid
from lightning_video.ops.random_masks import RandomMasks
from lightning_video.ops.recycling import Recycling
from lightning_video.ops.regularizers import Consistency, MeanVariance, Smoothness
from lightning_video.ops.reward import MotionReward, Reward
from lightning_video.ops.samplers import FlowSampler, PyramidSampler, ZeroStar
from lightning_video.ops.self_rollout import ChunkRange, SelfRollout
from lightning_video.ops.teaching import Distillation, FeatureTaps, Perceptual
from lightning_video.ops.token_sampling import Clusters, TokenSampler

__all__ = [
    "LDR",
    "AnnealedBeta",
    "Blur",
    "ChunkRange",
    "Clusters",
    "Codec",
    "Consistency",
    "Corruption",
    "Ddim",
    "Decay",
    "Decoupled",
    "Distillation",
    "DynamicShift",
    "Ema",
    "FeatureTaps",
    "FewStepSampler",
    "FlowSampler",
    "FlowSchedule",
    "Gan",
    "Helios",
    "HistoryAttention",
    "HistoryDropout",
    "HistoryWindow",
    "InputCorruption",
    "KeepBest",
    "Lora",
    "MeanVariance",
    "Moebius",
    "MotionReward",
    "MovingMasks",
    "NoiseSchedule",
    "OdeRegression",
    "Optim",
    "Pairs",
    "Paste",
    "Penalty",
    "Perceptual",
    "PhyWorldFiles",
    "PixelPyramid",
    "Prodigy",
    "Pyramid",
    "PyramidSampler",
    "RandomMasks",
    "Recompute",
    "Recycling",
    "ResNetPyramid",
    "Reward",
    "Role",
    "Saturation",
    "Schedule",
    "ScoreTime",
    "SelfRollout",
    "Smoothness",
    "StepListSampler",
    "StockUNet",
    "TextEncoder",
    "TokenSampler",
    "TokenText",
    "TokenTransformer",
    "VggPyramid",
    "VqVae",
    "WanVae",
    "ZeroStar",
    "described",
    "option",
]
