"""Base classes and helpers of the video metrics. A video is `[B, 3, T, H, W]` in [-1, 1], and B may be 0."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightning_video.core.errors import UserError

LEVELS = 127.5  # 8-bit levels in one unit of [-1, 1]
FRAMES_AT_ONCE = 32


def check_video(video: Tensor) -> None:
    if video.ndim != 5 or video.shape[1] != 3 or not video.is_floating_point() or 0 in video.shape[1:]:
        raise UserError(f"a video is float [B, 3, T, H, W] in [-1, 1], not {video.dtype} {list(video.shape)}")


def frame_blocks(clip: Tensor, overlap: int = 0) -> Iterator[Tensor]:
    """Yield a clip `[3, T, H, W]` in fp32 blocks `[t, 3, H, W]`, so that a long one needs little memory."""
    for start in range(0, clip.shape[1] - overlap, FRAMES_AT_ONCE):
        yield clip[:, start : start + FRAMES_AT_ONCE + overlap].transpose(0, 1).float().clamp(-1, 1)


def midpoints(length: int, count: int) -> list[int]:
    """The middle frame of each of `count` equal parts."""
    return [(2 * part + 1) * length // (2 * count) for part in range(count)]


def joined(state: list[Tensor] | Tensor) -> Tensor:
    """Concatenate a list state. Ours hold flat fp32 tensors, to match what a rank without any sample sends."""
    return dim_zero_cat(state) if len(state) else torch.zeros(0)


class MeanOverClips(Metric):
    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.zeros((), dtype=torch.float64), "sum")
        self.add_state("count", torch.zeros((), dtype=torch.float64), "sum")

    def _add(self, values: Tensor) -> None:
        self.total += values.sum()
        self.count += len(values)

    def compute(self) -> Tensor:
        return self.total / self.count


class ClipMetric(MeanOverClips):
    """The mean of a per-clip value. Clips of fewer than `least_frames` frames are left out."""

    least_frames = 1
    period = 1  # a slice of a clip must start at a multiple of this to be scored correctly

    def of_clip(self, clip: Tensor, *more: Any) -> Tensor:
        """Score one clip `[3, T, H, W]`. `more` are this clip's entries in the other arguments of `update`."""
        raise NotImplementedError

    @torch.no_grad()
    def each(self, video: Tensor, *more: Any) -> Tensor:
        """The value of each clip, `[B]`, or NaN. It changes no state."""
        check_video(video)
        if any(isinstance(other, str) or len(other) != len(video) for other in more):
            raise UserError(f"{type(self).__name__} needs a list with one entry for each of the {len(video)} clips")
        if video.shape[2] < self.least_frames or not len(video):
            return torch.full((len(video),), torch.nan, device=video.device)
        with torch.autocast(video.device.type, enabled=False):
            return torch.stack([self.of_clip(*row) for row in zip(video, *more, strict=True)])

    def update(self, video: Tensor, *more: Any) -> None:
        values = self.each(video, *more)
        if video.shape[2] >= self.least_frames:
            self._add(values.to(self.total))
