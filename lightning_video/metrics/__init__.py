"""torchmetrics classes."""

from lightning_video.metrics.ball import FollowsPrompt, StartSpread
from lightning_video.metrics.physics import PositionError, RadiusError

__all__ = ["FollowsPrompt", "PositionError", "RadiusError", "StartSpread"]
