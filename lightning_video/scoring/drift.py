"""HeliosBench's drift: how far a score moves between the start of a video and its end."""

from typing import Any

from torch import Tensor
from torchmetrics import Metric
from torchmetrics.wrappers.abstract import WrapperMetric

from lightning_video.scoring.base import ClipMetric

PERCENT = 15  # the share of the frames that is scored at each end


def _ends(frames: int, metric: Metric) -> tuple[slice, slice]:
    count, period = max(frames * PERCENT // 100, getattr(metric, "least_frames", 1)), getattr(metric, "period", 1)
    last = max(frames - count, 0) // period * period
    return slice(count), slice(last, last + count)


def _cut(value: Any, frames: slice) -> Any:
    """Slice the frames of a video; pass captions and flags through."""
    return value[..., frames, :, :] if isinstance(value, Tensor) and value.ndim >= 4 else value


class ClipDrift(ClipMetric):
    """The drift of a per-clip metric, computed for each clip separately."""

    def __init__(self, metric: ClipMetric) -> None:
        super().__init__()
        self.metric, self.least_frames = metric, metric.least_frames + metric.period

    def of_clip(self, clip: Tensor, *more: Any) -> Tensor:
        ends = _ends(clip.shape[1], self.metric)
        first, last = (self.metric.of_clip(*(_cut(value, end) for value in (clip, *more))) for end in ends)
        return (first - last).abs()


class Drift(WrapperMetric):
    """|`metric` on the first 15% of the frames - `metric` on the last 15%|. `update` takes what that metric's does.

    Where each clip has a value of its own, this is the mean of the clips' drifts; for a metric of a whole set, it is
    the set's. Each end has at least the frames that the metric needs. A video that is bad all along has no drift.
    """

    higher_is_better = False

    def __init__(self, metric: Metric) -> None:
        super().__init__()
        self.first = ClipDrift(metric) if isinstance(metric, ClipMetric) else metric.clone()
        self.last = None if isinstance(metric, ClipMetric) else metric.clone()
        self.reset()

    def update(self, video: Tensor, *more: Any, **named: Any) -> None:
        if self.last is None:
            self.first.update(video, *more, *named.values())  # a target or captions
            return
        for metric, end in zip((self.first, self.last), _ends(video.shape[2], self.first), strict=True):
            metric.update(*(_cut(value, end) for value in (video, *more)), **named)

    def compute(self) -> Tensor:
        return self.first.compute() if self.last is None else (self.first.compute() - self.last.compute()).abs()

    def forward(self, *args: Any, **named: Any) -> Tensor:
        """Update, and return the drift of this batch alone."""
        alone = self.clone()
        alone.reset()
        for metric in alone.children():
            metric.sync_on_compute = metric._to_sync = False  # type: ignore[assignment]
        for metric in (self, alone):
            metric.update(*args, **named)
        self._forward_cache = alone.compute()
        return self._forward_cache

    def reset(self) -> None:
        super().reset()
        for metric in (self.first, self.last):
            if metric is not None:
                metric.reset()
