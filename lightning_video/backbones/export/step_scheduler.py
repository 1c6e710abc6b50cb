"""The config with which a stock scheduler, given only their number, visits the noise levels of a step list."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from diffusers import FlowMatchEulerDiscreteScheduler

from lightning_video.diffusion.few_step import Step
from lightning_video.diffusion.flow import LEVELS

ROUNDING = 2e-6  # of a noise level, which stock computes in fp32


def told_apart(grid: Sequence[Step]) -> bool:
    """Whether the network is told another time than the noise level, as it is under a shift below 1."""
    return any(abs(step.time - step.sigma) > ROUNDING for step in grid)


def _shift_through(sigmas: Sequence[float]) -> float | None:
    """The shift that gives the second level, once `shift_terminal` has fixed the last.

    At a share x of the steps, stock has gone r = x(1 - c) / (1 - cx) of the way from 1 to its last level. There
    c = (s - 1)(1 - e) / (s(1 + (s - 1)e)), for the shift s and the least level e of its table.
    """
    x, r, e = 1 / (len(sigmas) - 1), (1 - sigmas[1]) / (1 - sigmas[-1]), 1 / LEVELS
    c = (x - r) / (x * (1 - r))
    linear = (1 - c) * (1 - e)
    discriminant = linear**2 - 4 * c * e * (1 - e)
    return None if discriminant < 0 else 2 * (1 - e) / (linear + math.sqrt(discriminant))


def _configs(sigmas: Sequence[float]) -> Iterator[dict[str, Any]]:
    """One for each of the scheduler's ways to space levels."""
    end = {"shift_terminal": sigmas[-1]} if len(sigmas) > 1 else {}
    yield end
    if 2 < len(sigmas) == len(set(sigmas)) and (shift := _shift_through(sigmas)):
        yield end | {"shift": shift}
    yield end | {"use_exponential_sigmas": True}
    yield end | {"use_karras_sigmas": True}


def scheduler_for(grid: Sequence[Step]) -> Any | None:
    """Any list of up to three steps has one, unless it is very lopsided, and so has any evenly spaced list."""
    sigmas = [step.sigma for step in grid]
    for config in () if told_apart(grid) else _configs(sigmas):
        scheduler = FlowMatchEulerDiscreteScheduler(**config, stochastic_sampling=True)
        scheduler.set_timesteps(len(grid))
        if all(abs(found - own) <= ROUNDING for found, own in zip(scheduler.sigmas[:-1].tolist(), sigmas, strict=True)):
            return scheduler
    return None
