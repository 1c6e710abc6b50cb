"""torchmetrics classes."""

from lightning_video.metrics.ball import FollowsPrompt, StartSpread
from lightning_video.metrics.removal import Flicker, HolePsnr, OutsideChange, SeamError

__all__ = ["Flicker", "FollowsPrompt", "HolePsnr", "OutsideChange", "SeamError", "StartSpread"]
