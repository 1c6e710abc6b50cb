"""PhyWorld's errors of position and radius, in world units, read from the pixels of a predicted clip."""

import math
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric

from lightning_video.core.errors import UserError
from lightning_video.methods.ldr.phyworld import FRAME_TIME, GIVEN, TASKS, WORLD, Truth

Figures = dict[str, tuple[float, float]]  # name: (what a clip adds to the sum, what it adds to the divisor)


def detect_balls(video: Tensor) -> Tensor:
    """The x, y (down) and radius of the red and the blue pixels, `[B, T, ball, 3]`. NaN where there are none."""
    levels = ((video.float().clamp(-1, 1) + 1) * 127.5).floor()
    high, low = (levels > 127).unbind(1), (levels < 127).unbind(1)
    masks = torch.stack([high[0] & low[1] & low[2], high[2] & low[0] & low[1]], 2)
    columns, rows = (masks.sum(axis).cpu().double() for axis in (-2, -1))
    count, index = rows.sum(-1), torch.arange(video.shape[-1])
    x, y = ((counts * index).sum(-1) / count for counts in (columns, rows))
    return torch.stack([x, y, (count / math.pi).sqrt().where(count > 0, torch.nan)], -1) * WORLD / video.shape[-1]


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if values.size else math.nan


class Track(NamedTuple):
    """The detected and the true trajectories of one clip's balls."""

    task: str
    found: np.ndarray  # [T, ball, (x, y, radius)]
    true: np.ndarray
    pixel: float  # the size of a pixel in world units

    def scored(self) -> np.ndarray:
        """The indices of the predicted frames in which the true balls are in view."""
        centres, radii = self.true[..., :2], self.true[..., 2:]
        low, high = centres - radii >= 0, centres + radii <= WORLD
        inside = low[:, 0, 0] & high[:, 1, 0] if self.task == "collision" else (low & high).all((1, 2))
        return GIVEN + np.flatnonzero(inside[GIVEN:])

    def contact(self) -> int:
        """The index, among the scored frames, after which a true speed changes; the second to last if none does."""
        speeds = np.diff(self.true[self.scored(), :, 0], axis=0) / FRAME_TIME
        changes = np.flatnonzero((np.abs(np.diff(speeds, axis=0)) > 0.1).any(1))
        return int(changes[0]) + 1 if len(changes) else max(len(speeds) - 1, 0)

    def position_errors(self, offset: float = 0.0) -> np.ndarray:
        """|dx| + |dy| of each ball in each scored frame. A lost ball is put at the edge that it would leave by."""
        scored, height = self.scored(), math.nan
        centres = self.found[scored, :, :2] + offset
        for frame in centres:
            for ball in np.flatnonzero(np.isnan(frame[:, 0])):
                frame[ball] = 0.0 if self.task == "collision" and ball == 0 else WORLD, height
            height = frame[0, 1]
        return np.asarray(np.abs(centres - self.true[scored, :, :2]).sum(-1))

    def radius_errors(self) -> np.ndarray:
        frames = np.arange(GIVEN, len(self.true)) if self.task == "collision" else self.scored()
        radii = self.found[frames, :, 2]
        if self.task == "looming":
            for index in np.flatnonzero(np.isnan(radii[1:, 0])):
                radii[index + 1] = radii[index]
        return np.asarray(np.abs(radii - self.true[frames, :, 2]))


def tracks(video: Tensor, truth: Truth) -> Iterator[Track]:
    clips, frames = truth.radii.shape[:2]
    if video.shape != (clips, 3, frames, video.shape[-1], video.shape[-1]):
        raise UserError(f"this truth scores a video of [{clips}, 3, {frames}, S, S], not {list(video.shape)}")
    true = torch.cat([truth.positions, truth.radii[..., None]], -1).cpu().double().numpy()
    true[..., 1] = WORLD - true[..., 1]
    for task, found, wanted in zip(truth.task.tolist(), detect_balls(video).numpy(), true, strict=True):
        balls = 2 if TASKS[task] == "collision" else 1
        yield Track(TASKS[task], found[:, :balls], wanted[:, :balls], WORLD / video.shape[-1])


def _defined(**values: float) -> Figures:
    return {name: (value, 1) for name, value in values.items() if not math.isnan(value)}


class _ByDistribution(Metric):
    """Reports each value as `id_<name>` and `ood_<name>`, and omits those that are undefined for every clip."""

    higher_is_better = False
    full_state_update = False
    means: ClassVar[tuple[str, ...]]
    counts: ClassVar[tuple[str, ...]]
    sums: Tensor  # [id or ood, figure, sum or divisor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(2, len(self.means + self.counts), 2, dtype=torch.float64), "sum")

    def tracks(self, video: Tensor, truth: Truth) -> Iterator[Track]:
        return tracks(video, truth)

    def figures(self, track: Track) -> Figures:
        raise NotImplementedError

    def update(self, video: Tensor, truth: Truth, in_distribution: Tensor) -> None:
        """`video` is `[B, 3, T, S, S]` in [-1, 1], and starts with the three given frames, which are not scored."""
        for track, inside in zip(self.tracks(video, truth), in_distribution.tolist(), strict=True):
            figures = self.figures(track)
            row = [figures.get(name, (0, 0)) for name in self.means + self.counts]
            self.sums[0 if inside else 1] += self.sums.new_tensor(row)

    def compute(self) -> dict[str, Tensor]:
        results = {}
        for index, name in enumerate(self.means + self.counts):
            for kind, (total, divisor) in zip(("id", "ood"), self.sums[:, index].clone(), strict=True):
                if divisor:
                    key = f"n_{kind}" if name == "n" else f"{kind}_{name}"
                    results[key] = total / divisor if name in self.means else total
        return results


class PositionError(_ByDistribution):
    """The mean over clips of |dx| + |dy|, in and out of distribution.

    `pos` is PhyWorld's figure, which for a collision starts after the contact; `pos_full` does not. `pos_centred`
    removes the half pixel by which `pos` is off. `pos_gap` is by how much `ood_pos` exceeds `id_pos`.

    Losing a ball can lower the error, so `lost` is the share of balls not found in the scored frames. Of the `n_id` and
    `n_ood` clips, `unscored` have no frame in view, and `pos_undefined` have no `pos`, for that or another reason.
    """

    means = ("pos_centred", "pos", "pos_full", "lost")
    counts = ("pos_undefined", "unscored", "n")

    def figures(self, track: Track) -> Figures:
        errors, lost = track.position_errors(), np.isnan(track.found[track.scored(), :, 0])
        first = track.contact() + 1 if track.task == "collision" else 0
        pos = _mean(errors[first:])
        return {"lost": (lost.sum(), lost.size)} | _defined(
            pos=pos,
            pos_centred=_mean(track.position_errors(track.pixel / 2)[first:]),
            pos_full=_mean(errors) if track.task == "collision" else math.nan,
            pos_undefined=math.isnan(pos),
            unscored=not errors.size,
            n=1,
        )

    def compute(self) -> dict[str, Tensor]:
        results = super().compute()
        if {"id_pos", "ood_pos"} <= results.keys():
            results["pos_gap"] = (results["ood_pos"] - results["id_pos"]).clamp(min=0)
        return results


class ExtrapolationError(PositionError):
    """The error of a baseline that needs no learning: balls go on as they move in the given frames of `video`.

    They keep their velocity, or with `accelerates` their acceleration, and stop at the picture's edge.
    """

    def __init__(self, accelerates: bool) -> None:
        super().__init__()
        self.accelerates = accelerates

    def tracks(self, video: Tensor, truth: Truth) -> Iterator[Track]:
        red, green, blue = video[:, :, :GIVEN].cpu().double().unbind(1)
        cover = F.threshold(torch.stack([red - green, blue - green], 2), 0.1, 0)  # finer than a pixel, unlike a mask
        size, steps = video.shape[-1], torch.arange(1 - GIVEN, video.shape[2] - GIVEN + 1).view(-1, 1, 1)
        centres = torch.stack([(cover.sum(axis) * torch.arange(size)).sum(-1) for axis in (-2, -1)], -1)
        first, second, third = (centres / cover.sum((-2, -1))[..., None] * WORLD / size).split(1, 1)
        curve = self.accelerates * steps * (steps + 1) / 2 * (third - 2 * second + first)
        paths = (third + steps * (third - second) + curve).clamp(0, WORLD).numpy()
        for track, path in zip(tracks(video, truth), paths, strict=True):
            yield track._replace(found=path[:, : track.found.shape[1]])


class RadiusError(_ByDistribution):
    """The mean over clips of the error in radius: `rad`, and for a collision `rad_post`, after the contact.

    `rad_undefined` counts the clips that have no `rad`, because a ball was lost or no frame was in view.
    """

    means = ("rad", "rad_post")
    counts = ("rad_undefined",)

    def figures(self, track: Track) -> Figures:
        errors = track.radius_errors()
        after = _mean(errors[track.contact() + 1 :]) if track.task == "collision" else math.nan
        return _defined(rad=_mean(errors), rad_post=after, rad_undefined=math.isnan(_mean(errors)))
