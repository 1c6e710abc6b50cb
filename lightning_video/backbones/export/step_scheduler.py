"""Finding a stock scheduler config that reproduces a step list's noise levels from the number of steps alone."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from diffusers import FlowMatchEulerDiscreteScheduler

from lightning_video.diffusion.few_step import Step
from lightning_video.diffusion.flow import LEVELS

ROUNDING = 2e-6  # the tolerance on a noise level, which diffusers computes in fp32


def time_differs_from_sigma(grid: Sequence[Step]) -> bool:
    """Whether any step's time differs from its sigma, as happens under a shift below 1."""
    return any(abs(step.time - step.sigma) > ROUNDING for step in grid)


def _shift_through(sigmas: Sequence[float]) -> float | None:
    """Solve for the shift that gives the second level, once `shift_terminal` has fixed the last.

    At a share x of the steps, stock has gone r = x(1 - c) / (1 - cx) of the way from 1 to its last level. There
    c = (s - 1)(1 - e) / (s(1 + (s - 1)e)), for the shift s and the least level e of its table.
    """
    x, r, e = 1 / (len(sigmas) - 1), (1 - sigmas[1]) / (1 - sigmas[-1]), 1 / LEVELS
    c = (x - r) / (x * (1 - r))
    linear = (1 - c) * (1 - e)
    discriminant = linear**2 - 4 * c * e * (1 - e)
    return None if discriminant < 0 else 2 * (1 - e) / (linear + math.sqrt(discriminant))


def _configs(sigmas: Sequence[float]) -> Iterator[dict[str, Any]]:
    """Yield a candidate config for each way in which the scheduler can space its levels."""
    end = {"shift_terminal": sigmas[-1]} if len(sigmas) > 1 else {}
    yield end
    if 2 < len(sigmas) == len(set(sigmas)) and (shift := _shift_through(sigmas)):
        yield end | {"shift": shift}
    yield end | {"use_exponential_sigmas": True}
    yield end | {"use_karras_sigmas": True}


def scheduler_for(grid: Sequence[Step]) -> Any | None:
    """Return a scheduler with these levels, or None. Even spacings have one, as do most lists of up to 3 steps."""
    sigmas = [step.sigma for step in grid]
    for config in () if time_differs_from_sigma(grid) else _configs(sigmas):
        scheduler = FlowMatchEulerDiscreteScheduler(**config, stochastic_sampling=True)
        scheduler.set_timesteps(len(grid))
        if all(abs(found - own) <= ROUNDING for found, own in zip(scheduler.sigmas[:-1].tolist(), sigmas, strict=True)):
            return scheduler
    return None
