"""Distribution matching: the noise levels that samples are scored at, and the gradient that they receive."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Positive, Whole, option
from lightning_video.diffusion.flow import LEVELS, per_sample, sample_mean, shifted


@option
class AnnealedBeta:
    """A Beta distribution that relaxes to the uniform one along a half cosine."""

    alpha: Positive = 4.0  # its first shape parameter at step 0
    beta: Positive = 1.5  # its second shape parameter at step 0
    steps: Whole = 500  # steps until it is uniform; 0 keeps it as it is

    def parameters(self, step: int) -> tuple[float, float]:
        strength = 0.5 * (1 + math.cos(math.pi * min(step / self.steps, 1))) if self.steps else 1.0
        return 1 + (self.alpha - 1) * strength, 1 + (self.beta - 1) * strength


@option
class ScoreTime:
    """How the noise level of a scored sample is drawn."""

    beta: AnnealedBeta | None = None  # uniform if absent
    highest: Annotated[float, Field(gt=0, le=1)] = 1.0  # the highest noise level, before the shift

    def draw(self, draws: Draws, step: int, factor: float, highest: Tensor | float | None = None) -> Tensor:
        """Draw a time for each sample, rounded to a whole timestep from 20 to 980."""
        u = 0.001 + 0.999 * draws.uniform() if self.beta is None else draws.beta(*self.beta.parameters(step))
        time = shifted(u.double() * (self.highest if highest is None else highest), max(factor, 1.0))
        return (time * LEVELS).clamp(20, 980).round() / LEVELS


@option
class Decoupled:
    """Takes the teacher's guidance at a noise level of its own, whose ceiling falls in two steps."""

    start: Whole = 2000  # from this step on the ceiling is `ceiling`
    end: Whole = 3000  # from this step on, the time of the student's exit step
    ceiling: Annotated[float, Field(gt=0, le=1)] = 0.565  # suits three equal stages

    def __post_init__(self) -> None:
        if self.end < self.start:
            raise UserError(f"end={self.end} must not come before start={self.start}")

    def highest(self, step: int, exit_time: Tensor) -> Tensor | float | None:
        if step < self.end:
            return None if step < self.start else self.ceiling
        return (exit_time * LEVELS + 1e-9).floor() / LEVELS


def score_sigma(time: Tensor, factor: float) -> Tensor:
    """Return the sigma of the shifted schedule that is nearest to `time`, which is already shifted."""
    table = shifted(1 - torch.arange(LEVELS, dtype=time.dtype, device=time.device) / LEVELS, factor)
    return table[(table - time[:, None]).abs().argmin(1)]


def distribution_matching(sample: Tensor, teacher_clean: Tensor, difference: Tensor) -> Tensor:
    """Return the DMD loss of each sample. Its gradient is `difference` / mean|sample - teacher| / element count."""
    x = sample.double()
    gradient = difference / per_sample(sample_mean((x - teacher_clean).abs()).clamp(min=1e-6))
    return 0.5 * sample_mean((x - (x - gradient).detach()) ** 2)
