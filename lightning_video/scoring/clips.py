"""Scores of clips that need no network. A video is `[B, 3, T, H, W]` in [-1, 1]."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure

from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError
from lightning_video.scoring.base import LEVELS, ClipMetric, check_video, frame_blocks, joined, midpoints
from lightning_video.scoring.optical_flow import optical_flow

FLOW_SIDE = 64  # the short side, in pixels, at which motion is measured
SSIM_WINDOW = 11
THUMBNAIL = (4, 8, 8)  # frames, rows and columns that diversity compares


def _frame_means(clip: Tensor, measure: Callable[[Tensor], Tensor], overlap: int = 0) -> Tensor:
    return torch.cat([measure(frames).flatten(1).mean(1) for frames in frame_blocks(clip, overlap)])


class MotionMagnitude(ClipMetric):
    """The mean length of the optical flow, in short sides of the picture a second.

    Opposite motions do not cancel, and a change of brightness or contrast is no motion.
    """

    least_frames = 2

    def __init__(self, fps: float = 16.0) -> None:
        super().__init__()
        self.fps = fps

    def _speeds(self, frames: Tensor) -> Tensor:
        size = [round(side * FLOW_SIDE / min(frames.shape[-2:])) for side in frames.shape[-2:]]
        grey = F.interpolate(frames.mean(1, keepdim=True), size, mode="bilinear", antialias=True)
        spread, mean = torch.std_mean(grey, (2, 3), keepdim=True)
        grey = (grey - mean) / spread.clamp(min=0.1)  # the floor avoids amplifying a blank frame's noise
        return torch.hypot(*optical_flow(grey[:-1], grey[1:]).unbind(1)) * self.fps / FLOW_SIDE

    def of_clip(self, clip: Tensor, *more: Any) -> Tensor:
        return _frame_means(clip, self._speeds, overlap=1).mean()


class TemporalFlicker(ClipMetric):
    """The change to a pixel that the next frame takes back, in 8-bit levels. Fades, cuts and moving edges give 0."""

    higher_is_better = False
    least_frames = 3

    def of_clip(self, clip: Tensor, *more: Any) -> Tensor:
        def excess(x: Tensor) -> Tensor:
            return (x[1:-1] - x[1:-1].clamp(torch.minimum(x[:-2], x[2:]), torch.maximum(x[:-2], x[2:]))).abs()

        return LEVELS * _frame_means(clip, excess, overlap=2).mean()


class ChunkSeams(ClipMetric):
    """The change into the first frame of a chunk, over the change into other frames: 1 where no seam shows.

    Args:
        chunk: Frames in a chunk.
    """

    higher_is_better = False

    def __init__(self, chunk: int) -> None:
        super().__init__()
        if chunk < 2:
            raise UserError(f"chunk={chunk} leaves no frames between the seams; give 2 or more")
        self.period, self.least_frames = chunk, chunk + 1

    def of_clip(self, clip: Tensor, *more: Any) -> Tensor:
        changes = LEVELS * _frame_means(clip, lambda x: x.diff(dim=0).abs(), overlap=1)
        seam = torch.arange(1, clip.shape[1], device=clip.device) % self.period == 0
        return changes[seam].mean().clamp(min=0.5) / changes[~seam].mean().clamp(min=0.5)  # below 0.5 is only rounding


class ColourSaturation(ClipMetric):
    """The mean chroma, which is a pixel's highest channel less its lowest: 0 for grey, and 1 for a pure colour."""

    def of_clip(self, clip: Tensor, *more: Any) -> Tensor:
        return _frame_means(clip, lambda x: x.amax(1) - x.amin(1)).mean() / 2


class Sharpness(ClipMetric):
    """The root mean square step between neighbouring pixels, in 8-bit levels. Blur lowers it, and noise raises it."""

    def of_clip(self, clip: Tensor, *more: Any) -> Tensor:
        def steps(x: Tensor) -> Tensor:
            return torch.cat([x.diff(dim=2).flatten(1), x.diff(dim=3).flatten(1)], 1) ** 2

        return LEVELS * _frame_means(clip, steps).sqrt().mean()


class _AgainstTarget(ClipMetric):
    higher_is_better = True

    def of_frames(self, frames: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError

    def update(self, video: Tensor, target: Tensor) -> None:
        super().update(video, target)

    def of_clip(self, clip: Tensor, *more: Any) -> Tensor:
        (target,) = more
        if clip.shape != target.shape:
            raise UserError(f"a clip of {list(clip.shape)} cannot be compared with a target of {list(target.shape)}")
        pairs = zip(frame_blocks(clip), frame_blocks(target), strict=True)
        return torch.cat([self.of_frames((x + 1) / 2, (y + 1) / 2).view(-1) for x, y in pairs]).mean()


class Psnr(_AgainstTarget):
    """`update(video, target)`: the mean over frames of the PSNR, in dB, up to 100."""

    def of_frames(self, frames: Tensor, target: Tensor) -> Tensor:
        return peak_signal_noise_ratio(frames, target, data_range=1.0, reduction="none", dim=(1, 2, 3)).clamp(max=100)


class Ssim(_AgainstTarget):
    """`update(video, target)`: the mean over frames of the structural similarity, with an 11-pixel Gaussian window."""

    def of_frames(self, frames: Tensor, target: Tensor) -> Tensor:
        if min(frames.shape[-2:]) < SSIM_WINDOW:
            raise UserError(f"SSIM needs sides of {SSIM_WINDOW} pixels or more, not {list(frames.shape[-2:])}")
        return torch.as_tensor(structural_similarity_index_measure(frames, target, data_range=1.0, reduction="none"))


class Diversity(Metric):
    """How much clips differ: the mean over pairs of the root mean square distance of thumbnails, in 8-bit levels.

    `update(video, captions)` pairs only clips of the same caption, and so shows whether the seed matters.
    Without any pair, the result is NaN.
    """

    higher_is_better = True
    full_state_update = False
    rows: list[Tensor]  # for each clip: its caption's hash, in three parts that fp32 holds exactly, then its thumbnail

    def __init__(self) -> None:
        super().__init__()
        self.add_state("rows", [], "cat")

    def update(self, video: Tensor, captions: Sequence[str] | None = None) -> None:
        check_video(video)
        for clip, caption in zip(video, [""] * len(video) if captions is None else captions, strict=True):
            frames = clip[:, midpoints(clip.shape[1], THUMBNAIL[0])].float().clamp(-1, 1)
            group = frames.new_tensor([(seed_of(caption) >> shift) % 2**21 for shift in (0, 21, 42)])
            self.rows.append(torch.cat([group, F.adaptive_avg_pool2d(frames, THUMBNAIL[1:]).flatten()]).to(self.device))

    def compute(self) -> Tensor:
        width = 3 * torch.Size(THUMBNAIL).numel()
        groups, thumbnails = joined(self.rows).double().view(-1, 3 + width).split([3, width], 1)
        distances = [F.pdist(thumbnails[(groups == group).all(1)]) for group in groups.unique(dim=0)]
        return LEVELS * torch.cat([thumbnails.new_zeros(0), *distances]).mean() / width**0.5
