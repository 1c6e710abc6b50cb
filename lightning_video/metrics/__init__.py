"""torchmetrics classes."""

from lightning_video.metrics.ball import FollowsPrompt, StartSpread

__all__ = ["FollowsPrompt", "StartSpread"]
