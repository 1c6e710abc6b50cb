"""Every option object. Users and the `_target_` keys of configs find them here, wherever they are defined."""

from lightning_video.backbones.codec import Codec, VqVae, WanVae
from lightning_video.backbones.helios.architecture import Helios
from lightning_video.backbones.history_attention import HistoryAttention
from lightning_video.backbones.image_encoder import ImageEncoder
from lightning_video.backbones.recompute import Recompute
from lightning_video.backbones.text import TextEncoder
from lightning_video.backbones.wan.architecture import Wan
from lightning_video.core.option import described, option
from lightning_video.core.request import Request
from lightning_video.diffusion.corruption import Blur, Corruption, InputCorruption, Saturation
from lightning_video.diffusion.distill import AnnealedBeta, Decoupled, ScoreTime
from lightning_video.diffusion.few_step import FewStepSampler, StepListSampler
from lightning_video.diffusion.flow import DynamicShift, FlowSchedule
from lightning_video.diffusion.flow_map import FlowMapSampler
from lightning_video.diffusion.history import HistoryDropout, HistoryWindow
from lightning_video.diffusion.pyramid import Pyramid
from lightning_video.diffusion.samplers import FlowSampler, PyramidSampler, ZeroStar
from lightning_video.engine.callbacks.checkpoints import KeepBest
from lightning_video.engine.optim import Decay, Optim, Prodigy, Schedule
from lightning_video.engine.role import Ema, PowerEma, Role
from lightning_video.engine.stepping import Figure
from lightning_video.methods.distill.gan import Gan, Penalty
from lightning_video.methods.distill.regression import OdeRegression, Pairs
from lightning_video.methods.distill.regularizers import Consistency, MeanVariance, Smoothness
from lightning_video.methods.distill.reward import MotionReward, Reward
from lightning_video.methods.distill.scm import Scm
from lightning_video.methods.distill.self_rollout import ChunkRange, SelfRollout
from lightning_video.methods.flow.recycling import Recycling
from lightning_video.methods.ldr.data import PhyWorldFiles
from lightning_video.methods.ldr.image_distance import PixelPyramid, ResNetPyramid, VggPyramid
from lightning_video.methods.ldr.network import LDR
from lightning_video.methods.perceiver.beam import BeamSearch
from lightning_video.methods.perceiver.data.files import TaskFiles
from lightning_video.methods.perceiver.data.scenes import TaskScenes
from lightning_video.methods.perceiver.data.tasks import Task
from lightning_video.methods.perceiver.joint import Masking, Mixup
from lightning_video.methods.perceiver.options import Perceiver, PromptTuning
from lightning_video.methods.perceiver.reader import PerceiverReward
from lightning_video.methods.perceiver.role import LayerwiseOptim, PerceiverRole
from lightning_video.methods.perceiver.routing import Capacity, Experts
from lightning_video.methods.perceiver.views import Frames
from lightning_video.methods.removal.distillation import Distillation, FeatureTaps, Perceptual
from lightning_video.methods.removal.image.diffusion import Ddim, NoiseSchedule
from lightning_video.methods.removal.image.unets import Moebius, StockUNet
from lightning_video.methods.removal.paste import Paste
from lightning_video.methods.removal.random_masks import RandomMasks
from lightning_video.methods.removal.video.holes import MovingMasks
from lightning_video.methods.samples import SamplePrompt, Samples
from lightning_video.methods.tokens.sampling import Clusters, TokenSampler
from lightning_video.methods.tokens.tokenizers import TokenText
from lightning_video.methods.tokens.transformer import TokenTransformer
from lightning_video.weights.lora import Lora, LoraFile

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
    "Figure",
    "FlowMapSampler",
    "FlowSampler",
    "FlowSchedule",
    "Frames",
    "Gan",
    "Helios",
    "HistoryAttention",
    "HistoryDropout",
    "HistoryWindow",
    "ImageEncoder",
    "InputCorruption",
    "KeepBest",
    "LayerwiseOptim",
    "Lora",
    "LoraFile",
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
    "PowerEma",
    "Prodigy",
    "PromptTuning",
    "Pyramid",
    "PyramidSampler",
    "RandomMasks",
    "Recompute",
    "Recycling",
    "Request",
    "ResNetPyramid",
    "Reward",
    "Role",
    "SamplePrompt",
    "Samples",
    "Saturation",
    "Schedule",
    "Scm",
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
    "Wan",
    "WanVae",
    "ZeroStar",
    "described",
    "option",
]
