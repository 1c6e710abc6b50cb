"""torchmetrics classes."""

from lightning_video.methods.ldr.metrics import PositionError, RadiusError
from lightning_video.methods.removal.metrics import Flicker, HolePsnr, OutsideChange, SeamError
from lightning_video.scoring.backbones import ClipJudge, VideoFeatures
from lightning_video.scoring.ball import FollowsPrompt, StartSpread
from lightning_video.scoring.clips import (
    ChunkSeams,
    ColourSaturation,
    Diversity,
    MotionMagnitude,
    Psnr,
    Sharpness,
    Ssim,
    TemporalFlicker,
)
from lightning_video.scoring.drift import Drift
from lightning_video.scoring.features import FrechetDistance, KernelDistance, PerceptualDistance, TextSimilarity
from lightning_video.scoring.helios_bench import helios_bench

__all__ = [
    "ChunkSeams",
    "ClipJudge",
    "ColourSaturation",
    "Diversity",
    "Drift",
    "Flicker",
    "FollowsPrompt",
    "FrechetDistance",
    "HolePsnr",
    "KernelDistance",
    "MotionMagnitude",
    "OutsideChange",
    "PerceptualDistance",
    "PositionError",
    "Psnr",
    "RadiusError",
    "SeamError",
    "Sharpness",
    "Ssim",
    "StartSpread",
    "TemporalFlicker",
    "TextSimilarity",
    "VideoFeatures",
    "helios_bench",
]
