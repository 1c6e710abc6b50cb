"""torchmetrics classes."""

from lightning_video.metrics.backbones import ClipJudge, VideoFeatures
from lightning_video.metrics.ball import FollowsPrompt, StartSpread
from lightning_video.metrics.clips import (
    ChunkSeams,
    ColourSaturation,
    Diversity,
    MotionMagnitude,
    Psnr,
    Sharpness,
    Ssim,
    TemporalFlicker,
)
from lightning_video.metrics.drift import Drift
from lightning_video.metrics.features import FrechetDistance, KernelDistance, TextSimilarity
from lightning_video.metrics.helios_bench import helios_bench
from lightning_video.metrics.physics import PositionError, RadiusError
from lightning_video.metrics.removal import Flicker, HolePsnr, OutsideChange, SeamError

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
