"""A rule-based judge of demo-world clips, `[B, 3, T, 64, 64]` in [-1, 1]. It checks the pixels of every frame."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_video.core.demo import CAPTIONS, RADIUS, SIZE, SPEED, distance_from, wrapped
from lightning_video.core.errors import UserError

MIN_OVERLAP = 0.7  # intersection over union of the bright pixels and a true ball at their centre
MAX_DRIFT = 0.75  # the most that the mean velocity may differ from the prompt's, in pixels a frame
MAX_JUMP = 4.0  # the most that any one step may differ from the prompt's, in pixels
MAX_OFFSET = 3.0  # the most that a ball may be from its true place, in pixels


class Verdict(NamedTuple):
    """For each clip, which tests it passes."""

    shape: Tensor
    colour: Tensor
    motion: Tensor

    @property
    def follows(self) -> Tensor:
        return self.shape & self.colour & self.motion


def _bright(video: Tensor) -> Tensor:
    if video.ndim != 5 or video.shape[1] != 3 or video.shape[2] < 2 or video.shape[3:] != (SIZE, SIZE):
        raise UserError(f"the judge takes [B, 3, T, {SIZE}, {SIZE}] with T of 2 or more, not {list(video.shape)}")
    return video.amax(1) > 0


def _centres(bright: Tensor) -> Tensor:
    """The circular mean (x, y) of each frame's bright pixels."""
    angle = (torch.arange(SIZE, device=bright.device) + 0.5) * 2 * math.pi / SIZE
    mass = torch.stack([bright.sum(-2), bright.sum(-1)], -2)
    return torch.atan2((mass * angle.sin()).sum(-1), (mass * angle.cos()).sum(-1)) * SIZE / (2 * math.pi) % SIZE


def judge(video: Tensor, captions: Sequence[str]) -> Verdict:
    if unknown := set(captions) - set(CAPTIONS):
        raise UserError(f"the judge knows only captions like '{next(iter(CAPTIONS))}', not '{unknown.pop()}'")
    bright, light = _bright(video), (video.float() + 1) / 2
    centres = _centres(bright)
    distance = distance_from(centres)

    def mean_colour(region: Tensor) -> Tensor:
        return (light * region[:, None]).sum((3, 4)) / region[:, None].sum((3, 4))

    disc = distance < RADIUS
    round_enough = (disc & bright).sum((2, 3)) / (disc | bright).sum((2, 3)) > MIN_OVERLAP
    dark = (mean_colour(distance > RADIUS + 3) < 0.25).all(1)

    wanted = torch.tensor([[CAPTIONS[c][0] == channel for channel in range(3)] for c in captions], device=video.device)
    core = mean_colour(distance < RADIUS - 3)
    colour = torch.where(wanted[..., None], core > 0.8, core < 0.3).all(1)

    heading = torch.tensor([CAPTIONS[caption][1] for caption in captions], device=video.device)
    error = wrapped(centres.diff(dim=1)) - SPEED * heading[:, None]
    motion = (error.mean(1).norm(dim=-1) < MAX_DRIFT) & (error.norm(dim=-1) < MAX_JUMP).all(1)
    return Verdict((round_enough & dark).all(1), colour.all(1), motion)


class FollowsPrompt(Metric):
    """The share of clips that show, in every frame, one ball of the prompt's colour, moving the prompt's way."""

    higher_is_better = True
    passed: Tensor
    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("passed", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, video: Tensor, captions: Sequence[str]) -> None:
        if len(video):
            self.passed += judge(video, captions).follows.sum()
            self.total += len(video)

    def compute(self) -> Tensor:
        return self.passed / self.total


class FollowsPicture(FollowsPrompt):
    """The share of clips that follow their prompt, and whose ball is where the true clip has it in every frame."""

    def update(self, video: Tensor, captions: Sequence[str], truth: Tensor) -> None:  # type: ignore[override]
        if len(video):
            offset = wrapped(_centres(_bright(video)) - _centres(_bright(truth))).norm(dim=-1)
            self.passed += (judge(video, captions).follows & (offset < MAX_OFFSET).all(1)).sum()
            self.total += len(video)


class StartSpread(Metric):
    """The share of balls that start in the emptiest quadrant: near 0.25 when starts are even, 0 after a collapse."""

    higher_is_better = True
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(4, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, video: Tensor) -> None:
        right, below = (_centres(_bright(video)[:, 0]) >= SIZE / 2).long().unbind(-1)
        self.counts += torch.bincount(right + 2 * below, minlength=4)

    def compute(self) -> Tensor:
        return self.counts.min() / self.counts.sum()
