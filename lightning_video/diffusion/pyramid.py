"""Coarse-to-fine flow: each stage covers a range of noise at its own size. Stage 0 is the coarsest."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

from pydantic import Field
from torch import Tensor

from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Positive, Probability, option
from lightning_video.diffusion.flow import LEVELS, Level, add_noise, level_index, shifted

TOP = 0.999  # the highest level in every table


def down(x: Tensor) -> Tensor:
    """Halve the height and width by averaging each 2x2 block."""
    return x.unflatten(-1, (-1, 2)).unflatten(-3, (-1, 2)).mean((-3, -1))


def up(x: Tensor) -> Tensor:
    """Double the height and width by nearest-neighbour upsampling."""
    return x.repeat_interleave(2, -2).repeat_interleave(2, -1)


def local_level(index: Level) -> Level:
    """Return the noise level of table entry `index` within a stage: near 1 at its start, and 0 at its end."""
    return TOP * (1 - index / LEVELS)


class Stage(NamedTuple):
    boundary: float  # the share of noise at which the stage before it ends
    start: float  # the share of noise at its own start, after re-noising
    end: float
    first_time: float  # the network's time input, in [0, 1]; not a share of noise
    last_time: float

    def time(self, index: Level) -> Level:
        return self.first_time + (self.last_time - self.first_time) * index / (LEVELS - 1)


class Item(NamedTuple):
    """One stage's training example."""

    noisy: Tensor
    velocity: Tensor
    level: Tensor
    time: Tensor


@option
class Pyramid:
    """Where the stages meet, and how a sample is carried from one to the next."""

    stages: Annotated[int, Field(ge=2, le=8)] = 3  # each has twice the sides of the one before
    ranges: tuple[Probability, ...] | None = None  # stages + 1 rising values from 0 to 1; equal parts by default
    gamma: Annotated[float, Field(gt=0, le=1 / 3)] = 1 / 3  # negative covariance of the noise added between stages
    shift: Positive = 1.0  # the shift of the noise schedule that the stages are cut from

    def __post_init__(self) -> None:
        edges = self.edges
        rising = all(int(a * LEVELS) < int(b * LEVELS) for a, b in itertools.pairwise(edges))
        if len(edges) != self.stages + 1 or edges[0] != 0 or edges[-1] != 1 or not rising:
            raise UserError(f"ranges={list(edges)} must be {self.stages + 1} rising values from 0 to 1")

    @property
    def edges(self) -> tuple[float, ...]:
        return self.ranges or tuple(k / self.stages for k in range(self.stages + 1))

    def _signal_scale(self, boundary: float) -> float:
        return 1 / (math.sqrt(1 + 1 / self.gamma) * boundary + 1 - boundary)

    def stage(self, k: int) -> Stage:
        def table(share: float) -> float:
            return shifted(local_level(float(min(int(share * LEVELS), LEVELS - 1))), self.shift)

        boundaries = [table(edge) for edge in self.edges[:-1]]
        ends = [*boundaries[1:], 0.0]
        starts = [boundaries[0], *(1 - self._signal_scale(o) * (1 - o) for o in boundaries[1:])]
        lengths = [start - end for start, end in zip(starts, ends, strict=True)]
        high = min(table(sum(lengths[:k]) / sum(lengths)), TOP)
        low = table(sum(lengths[: k + 1]) / sum(lengths))
        return Stage(boundaries[k], starts[k], ends[k], high, high + (low - high) * (LEVELS - 1) / LEVELS)

    def shrink(self, x: Tensor, k: int, gain: float = 1.0) -> Tensor:
        """Downsample full-size `x` to the size of stage `k`. A gain of 2 keeps white noise at unit variance."""
        for _ in range(self.stages - 1 - k):
            x = gain * down(x)
        return x

    def item(
        self, clean: Tensor, noise: Tensor, k: int, u: Tensor, corrupt: Callable[[Tensor], Tensor] | None = None
    ) -> Item:
        """Make a training example between stage `k`'s start and end points, from full-size latents and noise."""
        stage, x, noise = self.stage(k), self.shrink(clean, k), self.shrink(noise, k, gain=2)
        start = stage.start * noise + (1 - stage.start) * up(down(x)) if k else noise
        end = stage.end * noise + (1 - stage.end) * x
        index = level_index(u).double()
        level = local_level(index)
        noisy = add_noise(end if corrupt is None else corrupt(end), start, level).noisy
        return Item(noisy, start - end, level, stage.time(index))

    def start(self, k: int, previous: Tensor | None, shape: Sequence[int], draws: Draws) -> Tensor:
        """Return stage `k`'s start point in sampling: noise, or the previous stage's end, upsampled and re-noised."""
        if previous is None:
            return self.shrink(draws.normal(*shape), k, gain=2)
        boundary, doubled = self.stage(k).boundary, up(previous)
        alpha = self._signal_scale(boundary)
        return alpha * doubled + alpha * boundary / math.sqrt(self.gamma) * draws.blocks(doubled, self.gamma)
