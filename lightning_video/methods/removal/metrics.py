"""Scores of a filled hole. Frames are uint8 `[B, T, H, W, 3]`, and masks are bool `[B, T, H, W]`, true in holes.

Scores over whole frames would mostly measure the part that was never touched.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.image import peak_signal_noise_ratio

from lightning_video.methods.removal.baselines import grey, interpolated, mean_fill, nearest_frame
from lightning_video.scoring.backbones import VideoFeatures
from lightning_video.scoring.base import MeanOverClips
from lightning_video.scoring.features import FrechetDistance, PerceptualDistance

BASELINES = ("input", "grey", "mean_fill", "interpolated", "nearest_frame", "ceiling")

NamedMetric = Callable[[str, Callable[[], Metric], str], Metric]  # `Scores.metric`


class _InHoles(MeanOverClips):
    """Base class of the metrics that average over holes. Clips without a hole are left out."""

    @staticmethod
    def _in_holes(errors: Tensor, mask: Tensor) -> Tensor:
        """The mean of `[B, T, H, W, 3]` over the holes of each clip that has any."""
        area = mask.sum((1, 2, 3))
        return ((errors.mean(-1) * mask).sum((1, 2, 3), dtype=torch.float64) / area)[area > 0]


class HolePsnr(_InHoles):
    """PSNR inside the mask, in dB, up to 100."""

    higher_is_better = True

    def update(self, result: Tensor, target: Tensor, mask: Tensor) -> None:
        for clip, true, hole in zip(result, target, mask, strict=True):
            if hole.any():
                self._add(peak_signal_noise_ratio(clip[hole].double(), true[hole].double(), 255.0).clamp(max=100)[None])


class Flicker(_InHoles):
    """The mean error of the change from frame to frame, in 8-bit levels, where either frame has a hole."""

    higher_is_better = False

    def update(self, result: Tensor, target: Tensor, mask: Tensor) -> None:
        self._steps_into(range(1, result.shape[1]), result, target, mask)

    def _steps_into(self, frames: Sequence[int], result: Tensor, target: Tensor, mask: Tensor) -> None:
        after, before, error = list(frames), [frame - 1 for frame in frames], result.float() - target.float()
        self._add(self._in_holes((error[:, after] - error[:, before]).abs(), mask[:, after] | mask[:, before]))


class SeamError(Flicker):
    """`Flicker` at chunk boundaries only. `seams` are the indices of the frames that start a new chunk."""

    def __init__(self, seams: Sequence[int]) -> None:
        super().__init__()
        self.seams = seams

    def update(self, result: Tensor, target: Tensor, mask: Tensor) -> None:
        self._steps_into(self.seams, result, target, mask)


class OutsideChange(Metric):
    """The largest change to a pixel outside the edit region, in 8-bit levels."""

    full_state_update = False
    higher_is_better = False
    largest: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("largest", torch.zeros(()), "max")

    def update(self, result: Tensor, source: Tensor, region: Tensor) -> None:
        changes = (result[~region].float() - source[~region].float()).abs()
        self.largest = torch.cat([changes.flatten(), self.largest.view(1)]).max()

    def compute(self) -> Tensor:
        return self.largest


def simple_fills(source: Tensor, mask: Tensor) -> dict[str, Tensor]:
    """The untouched input and the fills that need no learning, by subject."""
    fills = [grey, mean_fill, interpolated] + [nearest_frame] * (source.shape[1] > 1)
    return {"input": source} | {
        fill.__name__: torch.stack([*map(fill, source, mask)]) if len(source) else source for fill in fills
    }


def score_fills(
    metric: NamedMetric,
    fills: Mapping[str, Tensor],
    source: Tensor,
    target: Tensor,
    mask: Tensor,
    region: Tensor,
    seams: Sequence[int] = (),
) -> None:
    """Score the valid samples of a batch.

    Args:
        fills: Pasted results by subject: "" for the network's, "ceiling" for the codec's, and `simple_fills`.
        region: The edit region.
    """
    for subject, result in fills.items():
        metric("hole_psnr", HolePsnr, subject).update(result, target, mask)
        if source.shape[1] > 1:
            metric("flicker", Flicker, subject).update(result, target, mask)
        if seams:
            metric("seam_error", lambda: SeamError(seams), subject).update(result, target, mask)
        if subject not in BASELINES:
            metric("outside_change", OutsideChange, subject).update(result, source, region)


def score_distances(metric: NamedMetric, backbone: VideoFeatures, fills: Mapping[str, Tensor], target: Tensor) -> None:
    """Score whole results against their targets, as Moebius does with FID and LPIPS, but under any `backbone`."""

    def features(video: Tensor) -> Tensor:
        found = backbone(video)
        return found if video.shape[2] > 1 else found.chunk(2, 1)[0]  # a picture's change over time is zero

    true = target.movedim(-1, 1) / 127.5 - 1
    for subject in [each for each in fills if each != "input"]:
        result = fills[subject].movedim(-1, 1) / 127.5 - 1
        metric("perceptual_distance", partial(PerceptualDistance, backbone.layers), subject).update(result, true)
        frechet = metric("frechet_distance", partial(FrechetDistance, features), subject)
        frechet.update(result, real=False)
        frechet.update(true, real=True)
