"""A distilled model's samplers, and their backward simulation, which stops each stage at a given step."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Annotated, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, option
from lightning_video.diffusion.distill import score_sigma
from lightning_video.diffusion.flow import (
    LEVELS,
    DynamicShift,
    Shift,
    add_noise,
    sample_mean,
    shift_at,
    shifted,
    to_clean,
)
from lightning_video.diffusion.history import Velocity
from lightning_video.diffusion.pyramid import local_level
from lightning_video.diffusion.samplers import StagedSampler, full_batch, truncated

Timestep = Annotated[int | float, Field(gt=0, le=LEVELS)]


class Step(NamedTuple):
    time: float
    sigma: float


class StageOutput(NamedTuple):
    """An early pyramid stage whose result is scored instead of the last stage's."""

    stage: int
    sigma: float  # the noise level that is removed from that result


class Simulated(NamedTuple):
    """One chunk from backward simulation. Each field has a row for each sample."""

    chunk: Tensor  # the chunk that later chunks continue
    scored: Tensor  # the same chunk, or an earlier stage's result
    exit_time: Tensor
    consistency_sum: Tensor  # half the squared distance of the exit step from earlier ones, summed over stages
    consistency_count: Tensor  # the stages in that sum: those that took several steps

    def where(self, chosen: Tensor, other: "Simulated") -> "Simulated":
        rows = (chosen.view(-1, *[1] * (own.ndim - 1)) for own in self)
        return Simulated(*map(torch.where, rows, self, other))


def estimates(
    velocity: Velocity, start: Tensor, times: list[Tensor], sigmas: list[Tensor], graph: bool, draws: Draws | None
) -> list[Tensor]:
    """Return each step's x0 estimate. Steps are re-noised with `start`, or with fresh noise if `draws` is given."""
    found: list[Tensor] = []
    for j, (time, sigma) in enumerate(zip(times, sigmas, strict=True)):
        noisy = start
        if found:
            noisy = add_noise(found[-1], start.detach() if draws is None else draws.like(start), sigma).noisy
        with torch.set_grad_enabled(torch.is_grad_enabled() and graph and j == len(times) - 1):
            found.append(to_clean(noisy, velocity(noisy, time), sigma))
    return found


def _run(velocity: Velocity, start: Tensor, grid: list[Step], graph: bool, draws: Draws | None) -> list[Tensor]:
    times, sigmas = ([full_batch(level, start) for level in levels] for levels in zip(*grid, strict=True))
    return estimates(velocity, start, times, sigmas, graph, draws)


def _simulated(stages: Sequence[list[Tensor]], chunk: Tensor, scored: Tensor, exit_time: float) -> Simulated:
    gaps = [0.5 * sample_mean((torch.stack(early, 1) - last[:, None]) ** 2) for *early, last in stages if early]
    total, count = sum(gaps, full_batch(0, chunk)), full_batch(len(gaps), chunk)
    return Simulated(chunk, scored, full_batch(exit_time, chunk), total, count)


@option
class FewStepSampler(StagedSampler):
    """A few steps in each pyramid stage. Each predicts the stage's end, and is re-noised with the stage's start."""

    amplify: bool = False  # twice the steps for a chunk that has no history

    @property
    def guidance(self) -> float:
        return 1.0

    @property
    def calls(self) -> int:
        return sum(self.steps)

    @property
    def counts(self) -> Sequence[int]:
        """The number of steps in each stage."""
        return self.steps

    def doubled(self) -> Self:
        return dataclasses.replace(self, steps=tuple(2 * n for n in self.steps), amplify=False)

    def opening(self) -> Self:
        """Return the sampler for a first chunk, which has no history."""
        return self.doubled() if self.amplify else self

    def indices(self, k: int) -> Tensor:
        """Return the indices of stage `k`'s steps in its table of noise levels."""
        return torch.arange(self.steps[k], dtype=torch.float64) * (LEVELS - 1) / self.steps[k]

    def levels(self, k: int, shape: Sequence[int], indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the times and sigmas at `indices`, which may be fractional, in stage `k`'s table."""
        stage, sigmas = self.pyramid.stage(k), shifted(local_level(indices), self.factor(k, shape))
        if self.shift is None:
            return stage.time(indices), sigmas
        return stage.last_time + (stage.first_time - stage.last_time) * sigmas, sigmas

    def sigma_at(self, k: int, shape: Sequence[int], times: Tensor) -> Tensor:
        """Look up the sigmas of the table entries that are nearest to `times`, as training does."""
        table_times, table_sigmas = self.levels(k, shape, torch.arange(LEVELS, dtype=torch.float64))
        return table_sigmas[(table_times - times[:, None]).abs().argmin(1)]

    def grid(self, k: int, shape: Sequence[int], training: bool) -> list[Step]:
        """Return stage `k`'s steps. Outside training, times are truncated to whole timesteps."""
        times, sigmas = self.levels(k, shape, self.indices(k))
        if not training:
            return [Step(truncated(t * LEVELS), s) for t, s in zip(times.tolist(), sigmas.tolist(), strict=True)]
        return [Step(*pair) for pair in zip(times.tolist(), self.sigma_at(k, shape, times).tolist(), strict=True)]

    def sample(self, velocity: Velocity, shape: Sequence[int], draws: Draws) -> Tensor:
        x = None
        for k in range(len(self.steps)):
            start = self.pyramid.start(k, x, shape, draws)
            x = _run(velocity, start, self.grid(k, shape, training=False), False, None)[-1]
        assert x is not None
        return x

    def simulate(
        self,
        velocity: Velocity,
        shape: Sequence[int],
        draws: Draws,
        exits: Sequence[int],
        keep_all_graphs: bool = False,
        output: StageOutput | None = None,
    ) -> Simulated:
        """Sample, stopping each stage at its step in `exits`. Only those steps carry gradient.

        Gradient flows back into a stage only if every later stage exits at its first step, so the other stages run
        without a graph, unless `keep_all_graphs` is set.
        """
        scored = len(exits) - 1 if output is None else output.stage
        first_graph = max((k for k in range(scored + 1) if exits[k] > 0 and not keep_all_graphs), default=0)
        stages, results = [], list[Tensor]()
        for k, last in enumerate(exits):
            start = self.pyramid.start(k, results[-1] if results else None, shape, draws)
            grid = self.grid(k, shape, training=True)[: last + 1]
            stages.append(_run(velocity, start, grid, keep_all_graphs or first_graph <= k <= scored, None))
            results.append(stages[-1][-1])
            if output is not None and k == scored:
                results[k] = (results[k] - output.sigma * draws.like(start)) / (1 - output.sigma)
        time = grid[-1].time
        if output is not None:
            time = self.pyramid.stage(scored).time(exits[scored] * (LEVELS - 1) / self.steps[scored])
        return _simulated(stages, results[-1], results[scored], time)


@option
class StepListSampler:
    """A few steps at full size, with fresh noise between them, as in Self Forcing."""

    # falling, before the shift; the first step is given pure noise, which is 1000
    timesteps: Annotated[tuple[Timestep, ...], Field(min_length=1)] = (1000, 750, 500, 250)
    shift: Shift = 5.0
    frames: Count | None = None  # latent frames whose tokens a dynamic shift counts; a chunk's by default

    def __post_init__(self) -> None:
        if any(a <= b for a, b in itertools.pairwise(self.timesteps)):
            raise UserError(f"timesteps={list(self.timesteps)} must fall")
        if self.frames is not None and not isinstance(self.shift, DynamicShift):
            raise UserError("frames has no effect without a dynamic shift; remove it")

    @property
    def guidance(self) -> float:
        return 1.0

    @property
    def calls(self) -> int:
        return len(self.timesteps)

    @property
    def counts(self) -> Sequence[int]:
        return [self.calls]

    def opening(self) -> Self:
        return self

    def factor(self, shape: Sequence[int]) -> float:
        return shift_at(self.shift, (self.frames or shape[-3], *shape[-2:]))

    def grid(self, shape: Sequence[int]) -> list[Step]:
        times = shifted(torch.tensor(self.timesteps, dtype=torch.float64) / LEVELS, max(self.factor(shape), 1.0))
        return [Step(*pair) for pair in zip(times.tolist(), self.sigma_at(0, shape, times).tolist(), strict=True)]

    def sigma_at(self, k: int, shape: Sequence[int], times: Tensor) -> Tensor:
        """Return the sigmas of shifted `times`, which differ from them only under a shift below 1."""
        return times if (factor := self.factor(shape)) >= 1 else score_sigma(times, factor)

    def with_steps(self, steps: int) -> Self:
        """Spread another number of steps evenly along this list, which ends at 0."""
        places = np.arange(steps) * self.calls / steps
        timesteps = np.interp(places, range(self.calls + 1), [*self.timesteps, 0])
        return dataclasses.replace(self, timesteps=tuple(timesteps.tolist()))

    def sample(self, velocity: Velocity, shape: Sequence[int], draws: Draws) -> Tensor:
        return _run(velocity, draws.normal(*shape), self.grid(shape), False, draws)[-1]

    def simulate(
        self,
        velocity: Velocity,
        shape: Sequence[int],
        draws: Draws,
        exits: Sequence[int],
        keep_all_graphs: bool = False,
        output: StageOutput | None = None,
    ) -> Simulated:
        """Sample up to step `exits[0]`. There is only one stage, so the last two arguments are ignored."""
        found = _run(velocity, draws.normal(*shape), self.grid(shape)[: exits[0] + 1], True, draws)
        return _simulated([found], found[-1], found[-1], self.timesteps[exits[0]] / LEVELS)
