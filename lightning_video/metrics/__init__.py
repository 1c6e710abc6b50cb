"""torchmetrics classes."""

from lightning_video.metrics.ball import FollowsPrompt, StartSpread
from lightning_video.metrics.helios_bench import helios_bench
from lightning_video.metrics.physics import PositionError, RadiusError
from lightning_video.metrics.removal import Flicker, HolePsnr, OutsideChange, SeamError

__all__ = [
    "Flicker",
    "FollowsPrompt",
    "HolePsnr",
    "OutsideChange",
    "PositionError",
    "RadiusError",
    "SeamError",
    "StartSpread",
    "helios_bench",
]
