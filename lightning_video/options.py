"""Every option object. Users and the `_target_` keys of configs find them here, wherever they are defined."""

from lightning_video.core.option import described, option
from lightning_video.data.physics import PhyWorldFiles
from lightning_video.data.task_files import TaskFiles
from lightning_video.data.task_scenes import TaskScenes
from lightning_video.data.tasks import Task
from lightning_video.engine.checkpoints import KeepBest
from lightning_video.engine.optim import Decay, Optim, Prodigy, Schedule
from lightning_video.engine.perceiver_role import LayerwiseOptim, PerceiverRole
from lightning_video.engine.role import Ema, Role
from lightning_video.models.codec import Codec, VqVae, WanVae
from lightning_video.models.helios import Helios
from lightning_video.models.history_attention import HistoryAttention
from lightning_video.models.image_distance import PixelPyramid, ResNetPyramid, VggPyramid
from lightning_video.models.ldr import LDR
from lightning_video.models.lora import Lora
from lightning_video.models.perceiver_options import Perceiver, PromptTuning
from lightning_video.models.recompute import Recompute
from lightning_video.models.text import TextEncoder
from lightning_video.models.token_codecs import TokenText
from lightning_video.models.token_transformer import TokenTransformer
from lightning_video.models.understanding import PerceiverReward
from lightning_video.models.unets import Moebius, StockUNet
from lightning_video.ops.beam import BeamSearch
from lightning_video.ops.corruption import Blur, Corruption, InputCorruption, Saturation
from lightning_video.ops.diffusion import Ddim, NoiseSchedule
from lightning_video.ops.distill import AnnealedBeta, Decoupled, ScoreTime
from lightning_video.ops.few_step import FewStepSampler, StepListSampler
from lightning_video.ops.flow import DynamicShift, FlowSchedule
from lightning_video.ops.gan import Gan, Penalty
from lightning_video.ops.history import HistoryDropout, HistoryWindow
from lightning_video.ops.holes import MovingMasks
from lightning_video.ops.joint import Masking, Mixup
from lightning_video.ops.ode import OdeRegression, Pairs
from lightning_video.ops.paste import Paste
from lightning_video.ops.pyramid import Pyramid
from lightning_video.ops.random_masks import RandomMasks
from lightning_video.ops.recycling import Recycling
from lightning_video.ops.regularizers import Consistency, MeanVariance, Smoothness
from lightning_video.ops.reward import MotionReward, Reward
from lightning_video.ops.routing import Capacity, Experts
from lightning_video.ops.samplers import FlowSampler, PyramidSampler, ZeroStar
from lightning_video.ops.self_rollout import ChunkRange, SelfRollout
from lightning_video.ops.teaching import Distillation, FeatureTaps, Perceptual
from lightning_video.ops.token_sampling import Clusters, TokenSampler
from lightning_video.ops.views import Frames

__all__ = [
    "LDR",
    "AnnealedBeta",
    "BeamSearch",
    "Blur",
    "Capacity",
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
    "Experts",
    "FeatureTaps",
    "FewStepSampler",
    "FlowSampler",
    "FlowSchedule",
    "Frames",
    "Gan",
    "Helios",
    "HistoryAttention",
    "HistoryDropout",
    "HistoryWindow",
    "InputCorruption",
    "KeepBest",
    "LayerwiseOptim",
    "Lora",
    "Masking",
    "MeanVariance",
    "Mixup",
    "Moebius",
    "MotionReward",
    "MovingMasks",
    "NoiseSchedule",
    "OdeRegression",
    "Optim",
    "Pairs",
    "Paste",
    "Penalty",
    "Perceiver",
    "PerceiverReward",
    "PerceiverRole",
    "Perceptual",
    "PhyWorldFiles",
    "PixelPyramid",
    "Prodigy",
    "PromptTuning",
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
    "Task",
    "TaskFiles",
    "TaskScenes",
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
