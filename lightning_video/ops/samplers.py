"""Samplers: each turns noise into one chunk, given a velocity function. `shape` is (C, T, h, w) at full size."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, HeliosScheduler, UniPCMultistepScheduler
from pydantic import Field
from torch import Tensor

from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, option
from lightning_video.ops.flow import (
    LEVELS,
    DynamicShift,
    Shift,
    add_noise,
    shift_factor,
    shifted,
    to_clean,
    token_count,
)
from lightning_video.ops.pyramid import TOP, Pyramid, local_level

Velocity = Callable[[Tensor, Tensor], Tensor]  # (noisy, time per sample) -> velocity
Guidance = Annotated[float, Field(ge=1)]
Solver = Literal["euler", "unipc"]


def guided(conditional: Velocity, negative: Velocity, scale: float) -> Velocity:
    """Classifier-free guidance in diffusers' convention: a scale of 1 is none, and makes no second call."""
    if scale == 1:
        return conditional
    return lambda noisy, time: torch.lerp(negative(noisy, time), conditional(noisy, time), scale)


def _each(value: float, like: Tensor) -> Tensor:
    return torch.full((len(like),), value, dtype=torch.float64, device=like.device)


def _truncated(timestep: float) -> float:
    """Pyramid sampling tells the network whole timesteps, as the stock pipeline does."""
    return int(timestep + 1e-9) / LEVELS


def _integrate(velocity: Velocity, x: Tensor, scheduler: Any, told: Callable[[float], float]) -> Tensor:
    for timestep in scheduler.timesteps:
        v = velocity(x, _each(told(float(timestep)), x))
        with torch.autocast(x.device.type, enabled=False):
            x = scheduler.step(v, timestep, x, return_dict=False)[0]
    return x


@option
class FlowSampler:
    """Many steps at full size, for the history model."""

    steps: Count = 20
    guidance: Guidance = 5.0
    solver: Solver = "unipc"
    shift: Shift = 3.0

    @property
    def calls(self) -> int:
        """Network calls for one chunk."""
        return self.steps * (1 if self.guidance == 1 else 2)

    def sample(self, velocity: Velocity, shape: Sequence[int], draws: Draws) -> Tensor:
        scheduler = HeliosScheduler(stages=1, stage_range=[0, 1], scheduler_type=self.solver)
        sigmas = torch.from_numpy(np.linspace(TOP, 0, self.steps + 1)[:-1])
        scheduler.set_timesteps(
            self.steps, sigmas=shifted(sigmas, shift_factor(self.shift, token_count(shape))).numpy()
        )
        return _integrate(velocity, draws.normal(*shape), scheduler, lambda timestep: timestep / LEVELS)


@option
class WanSampler(FlowSampler):
    """The same settings on the schedulers of Wan's stock pipeline, whose levels differ a little from Helios's."""

    def scheduler(self, shape: Sequence[int]) -> Any:
        shift = shift_factor(self.shift, token_count(shape))
        if self.solver == "euler":
            return FlowMatchEulerDiscreteScheduler(shift=shift)
        return UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift)

    def sample(self, velocity: Velocity, shape: Sequence[int], draws: Draws) -> Tensor:
        scheduler = self.scheduler(shape)
        scheduler.set_timesteps(self.steps)
        scheduler.set_begin_index(0)
        return _integrate(velocity, draws.normal(*shape), scheduler, lambda timestep: timestep / LEVELS)


@option
class StagedSampler:
    """What the two samplers that climb the pyramid share."""

    pyramid: Pyramid = Pyramid()
    steps: tuple[Count, ...] = (2, 2, 2)  # for each stage, coarse first
    shift: Shift = None
    # Whose tokens a dynamic shift counts: "stock" those of the stage before, as diffusers does; "stage" its own.
    count: Literal["stock", "stage"] = "stock"

    def __post_init__(self) -> None:
        if len(self.steps) != self.pyramid.stages:
            raise UserError(f"steps={list(self.steps)} needs one entry for each of the {self.pyramid.stages} stages")
        if self.count == "stage" and not isinstance(self.shift, DynamicShift):
            raise UserError(
                "count=stage has no effect without a dynamic shift; set shift={kind:linear}, or count=stock"
            )
        if self.shift is not None and self.pyramid.shift != 1:
            raise UserError("shift and pyramid.shift exclude each other; set shift=null or pyramid.shift=1")

    def tokens(self, k: int, shape: Sequence[int]) -> int:
        """The token count that stage `k`'s shift is taken at."""
        counted = max(k - 1, 0) if self.count == "stock" else k
        return token_count(shape) // 4 ** (self.pyramid.stages - 1 - counted)

    def factor(self, k: int, shape: Sequence[int]) -> float:
        return shift_factor(self.shift, self.tokens(k, shape))

    def stock_schedule(self) -> dict[str, Any]:
        """The pyramid as arguments of a stock Helios scheduler."""
        pyramid = self.pyramid
        return {
            "stages": pyramid.stages,
            "stage_range": list(pyramid.edges),
            "gamma": pyramid.gamma,
            "shift": pyramid.shift,
            "use_dynamic_shifting": self.shift is not None,
            "time_shift_type": "linear",
        }


@option
class PyramidSampler(StagedSampler):
    """Many steps, most of them at reduced size."""

    steps: tuple[Count, ...] = (20, 20, 20)
    guidance: Guidance = 5.0
    solver: Solver = "unipc"

    @property
    def calls(self) -> int:
        return sum(self.steps) * (1 if self.guidance == 1 else 2)

    def sample(self, velocity: Velocity, shape: Sequence[int], draws: Draws) -> Tensor:
        scheduler = HeliosScheduler(**self.stock_schedule(), scheduler_type=self.solver)
        x = None
        for k, steps in enumerate(self.steps):
            scheduler.set_timesteps(steps, k, mu=self.factor(k, shape))
            x = _integrate(velocity, self.pyramid.start(k, x, shape, draws), scheduler, _truncated)
        assert x is not None
        return x


class Step(NamedTuple):
    time: float
    sigma: float


@option
class FewStepSampler(StagedSampler):
    """A distilled model's sampler: estimate the stage's end point, then mix the stage's own start back in."""

    @property
    def guidance(self) -> float:
        return 1.0

    @property
    def calls(self) -> int:
        return sum(self.steps)

    def _grid(self, k: int, shape: Sequence[int], indices: Tensor) -> tuple[Tensor, Tensor]:
        """Times and sigmas at these, possibly fractional, entries of stage `k`'s table."""
        stage, sigmas = self.pyramid.stage(k), shifted(local_level(indices), self.factor(k, shape))
        if self.shift is None:
            return stage.time(indices), sigmas
        return stage.last_time + (stage.first_time - stage.last_time) * sigmas, sigmas

    def grid(self, k: int, shape: Sequence[int], training: bool) -> list[Step]:
        """Stage `k`'s steps. Training takes sigma from the nearest table entry; sampling truncates the time."""
        indices = torch.arange(self.steps[k], dtype=torch.float64) * (LEVELS - 1) / self.steps[k]
        times, sigmas = self._grid(k, shape, indices)
        if not training:
            return [Step(_truncated(t * LEVELS), s) for t, s in zip(times.tolist(), sigmas.tolist(), strict=True)]
        table_times, table_sigmas = self._grid(k, shape, torch.arange(LEVELS, dtype=torch.float64))
        nearest = (table_times - times[:, None]).abs().argmin(1)
        return [Step(*pair) for pair in zip(times.tolist(), table_sigmas[nearest].tolist(), strict=True)]

    def _climb(
        self, velocity: Velocity, shape: Sequence[int], draws: Draws, grids: Sequence[list[Step]], first_graph: int
    ) -> Tensor:
        x = None
        for k, grid in enumerate(grids):
            x = start = self.pyramid.start(k, x, shape, draws)
            for j, step in enumerate(grid):
                sigma = _each(step.sigma, x)
                with torch.set_grad_enabled(torch.is_grad_enabled() and k >= first_graph and j == len(grid) - 1):
                    noisy = add_noise(x.detach(), start.detach(), sigma).noisy if j else start
                    x = to_clean(noisy, velocity(noisy, _each(step.time, x)), sigma)
        assert x is not None
        return x

    def sample(self, velocity: Velocity, shape: Sequence[int], draws: Draws) -> Tensor:
        grids = [self.grid(k, shape, training=False) for k in range(len(self.steps))]
        return self._climb(velocity, shape, draws, grids, first_graph=len(grids))

    def simulate(self, velocity: Velocity, shape: Sequence[int], draws: Draws, exits: Sequence[int]) -> Tensor:
        """Backward simulation: each stage stops at its exit step, the only one that carries gradient.

        Gradient reaches a stage only through later stages that exit at their first step, so no other builds a graph.
        """
        grids = [self.grid(k, shape, training=True)[: last + 1] for k, last in enumerate(exits)]
        first_graph = max((k for k, last in enumerate(exits) if last > 0), default=0)
        return self._climb(velocity, shape, draws, grids, first_graph)


Sampler = FlowSampler | PyramidSampler | FewStepSampler
