"""Flow maps, whose network predicts the mean velocity from one noise level down to another."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from torch import Tensor

from lightning_video.core.draws import Draws
from lightning_video.core.option import Count, Positive, option
from lightning_video.diffusion.flow import shifted
from lightning_video.diffusion.samplers import full_batch

Jump = Callable[..., Tensor]  # (noisy, sigma, the sigma to reach) -> the mean velocity between them


def jumped(jump: Jump, x: Tensor, sigmas: Iterable[float]) -> Tensor:
    """Take `x` from the first of `sigmas` to the last, through the others."""
    for sigma, end in itertools.pairwise(sigmas):
        x = x - (sigma - end) * jump(x, full_batch(sigma, x), full_batch(end, x))
    return x


@option
class FlowMapSampler:
    """Any number of jumps of a flow map, without guidance or fresh noise."""

    steps: Count = 4  # network calls
    shift: Positive = 5.0  # moves the evenly spaced levels towards noise

    @property
    def guidance(self) -> float:
        return 1.0

    @property
    def calls(self) -> int:
        return self.steps

    @property
    def sigmas(self) -> list[float]:
        """The noise levels from 1 to 0."""
        return [1.0, *(shifted(1 - step / self.steps, self.shift) for step in range(1, self.steps + 1))]

    def with_steps(self, steps: int) -> Self:
        return dataclasses.replace(self, steps=steps)

    def sample(self, velocity: Jump, shape: Sequence[int], draws: Draws) -> Tensor:
        return jumped(velocity, draws.normal(*shape), self.sigmas)
