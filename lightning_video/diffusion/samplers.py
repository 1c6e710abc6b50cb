"""Samplers: each turns noise into one chunk, given a velocity function. `shape` is (C, T, h, w) at full size."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Protocol, Self

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, HeliosScheduler, UniPCMultistepScheduler
from pydantic import Field
from torch import Tensor
from typing_extensions import TypedDict

from lightning_video.core.batches import Lead, Text
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Whole, option
from lightning_video.diffusion.flow import (
    LEVELS,
    DynamicShift,
    Shift,
    per_sample,
    shift_at,
    shift_factor,
    shifted,
    token_count,
)
from lightning_video.diffusion.history import Bind, Velocity
from lightning_video.diffusion.pyramid import TOP, Pyramid

Scale = float | Callable[[Tensor], Tensor]  # a guidance scale, or a function from each sample's time to its scale
Guidance = Annotated[float, Field(ge=1)]
Solver = Literal["euler", "unipc"]


class SolverSettings(TypedDict, total=False):
    """Further arguments of diffusers' schedulers, under their names. `solver_type` is left out: bh1 ends in NaN."""

    solver_order: Count
    predict_x0: bool
    lower_order_final: bool
    disable_corrector: list[Whole]
    final_sigmas_type: Literal["zero", "sigma_min"]
    shift_terminal: Annotated[float, Field(ge=0, lt=1)] | None
    use_karras_sigmas: bool
    use_exponential_sigmas: bool


def scheduler_of(kind: Any, settings: SolverSettings | None, **config: Any) -> Any:
    """Build a diffusers scheduler, ignoring the settings that it does not take, as `from_config` does."""
    takes = inspect.signature(kind).parameters
    return kind(**{name: value for name, value in {**(settings or {}), **config}.items() if name in takes})


class Sampler(Protocol):
    @property
    def guidance(self) -> float: ...
    @property
    def calls(self) -> int: ...
    def sample(self, velocity: Velocity, shape: Sequence[int], draws: Draws) -> Tensor: ...


def guided(conditional: Velocity, negative: Velocity, scale: float) -> Velocity:
    """Classifier-free guidance in diffusers' convention: a scale of 1 is none, and makes no second call."""
    if scale == 1:
        return conditional
    return lambda noisy, time: torch.lerp(negative(noisy, time), conditional(noisy, time), scale)


def text_guided(
    bind: Bind, text: Text, negative: Text, history: Lead | None, scale: Scale, projected: bool = False
) -> Velocity:
    """Apply classifier-free guidance, with both branches batched into one network call.

    With `projected`, as in CFG-Zero*, the negative velocity is first scaled to fit the conditional one.
    """
    if scale == 1:
        return bind(text, history)
    both = bind(Text.cat([negative, text]), history)

    def velocity(noisy: Tensor, time: Tensor) -> Tensor:
        away, towards = both(noisy, time).chunk(2)
        if projected:
            away = away * per_sample((towards * away).flatten(1).sum(1) / (away.square().flatten(1).sum(1) + 1e-8))
        return torch.lerp(away, towards, per_sample(scale(time)).to(away) if callable(scale) else scale)

    return velocity


def full_batch(value: float, like: Tensor) -> Tensor:
    """Return a float64 tensor that holds `value` once for each sample of `like`."""
    return torch.full((len(like),), value, dtype=torch.float64, device=like.device)


def truncated(timestep: float) -> float:
    """Truncate to a whole timestep, as the stock pyramid pipeline does, and scale it to [0, 1]."""
    return int(timestep + 1e-9) / LEVELS


def integrate(
    velocity: Velocity, x: Tensor, scheduler: Any, to_time: Callable[[float], float], idle: int = 0
) -> Tensor:
    """Run the scheduler's denoising loop from `x`. The first `idle` steps use zero velocity."""
    for index, timestep in enumerate(scheduler.timesteps):
        v = torch.zeros_like(x) if index < idle else velocity(x, full_batch(to_time(float(timestep)), x))
        with torch.autocast(x.device.type, enabled=False):
            x = scheduler.step(v, timestep, x, return_dict=False)[0]
    return x


@option
class FlowSampler:
    """A many-step ODE sampler at full resolution."""

    steps: Count = 20  # denoising steps for a chunk
    guidance: Guidance = 5.0  # diffusers' guidance scale; 1 is none
    solver: Solver = "unipc"  # the ODE solver
    shift: Shift = 3.0
    solver_settings: SolverSettings | None = None  # further arguments of diffusers' scheduler, such as solver_order
    guidance_low: Guidance | None = None  # the low-noise expert's scale, if it differs; unused at guidance 1

    @property
    def calls(self) -> int:
        """Network calls for one chunk."""
        return self.steps * (1 if self.guidance == 1 else 2)

    def sample(self, velocity: Velocity, shape: Sequence[int], draws: Draws) -> Tensor:
        scheduler = scheduler_of(
            HeliosScheduler, self.solver_settings, stages=1, stage_range=[0, 1], scheduler_type=self.solver
        )
        sigmas = torch.from_numpy(np.linspace(TOP, 0, self.steps + 1)[:-1])
        scheduler.set_timesteps(self.steps, sigmas=shifted(sigmas, shift_at(self.shift, shape)).numpy())
        return integrate(velocity, draws.normal(*shape), scheduler, lambda timestep: timestep / LEVELS)


@option
class WanSampler(FlowSampler):
    """A `FlowSampler` on the schedulers of Wan's stock pipeline, whose levels differ a little from Helios's."""

    @classmethod
    def of(cls, sampler: FlowSampler) -> Self:
        return cls(**{field.name: getattr(sampler, field.name) for field in dataclasses.fields(sampler)})

    def scheduler(self, shape: Sequence[int]) -> Any:
        shift = shift_at(self.shift, shape)
        if self.solver == "euler":
            return scheduler_of(FlowMatchEulerDiscreteScheduler, self.solver_settings, shift=shift)
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": shift}
        return scheduler_of(UniPCMultistepScheduler, self.solver_settings, **flow)

    def set_timesteps(self, scheduler: Any, shape: Sequence[int]) -> None:
        """Set the timesteps as the stock pipeline does. Other families override this and `scheduler`."""
        scheduler.set_timesteps(self.steps)

    def sample(self, velocity: Velocity, shape: Sequence[int], draws: Draws) -> Tensor:
        self.set_timesteps(scheduler := self.scheduler(shape), shape)
        scheduler.set_begin_index(0)
        return integrate(velocity, draws.normal(*shape), scheduler, lambda timestep: timestep / LEVELS)


@option
class StagedSampler:
    """The base of the two pyramid samplers, which sample stage by stage from coarse to fine."""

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
        """Return the token count from which stage `k`'s dynamic shift is computed."""
        counted = max(k - 1, 0) if self.count == "stock" else k
        return token_count(shape) // 4 ** (self.pyramid.stages - 1 - counted)

    def factor(self, k: int, shape: Sequence[int]) -> float:
        return shift_factor(self.shift, self.tokens(k, shape))

    def stock_schedule(self) -> dict[str, Any]:
        """Return the pyramid's settings as arguments of a stock Helios scheduler."""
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
class ZeroStar:
    """CFG-Zero* (Fan et al., 2025)."""

    idle_steps: Whole = 2  # the first steps of the coarsest stage, which leave the noise as it is


@option
class PyramidSampler(StagedSampler):
    """A many-step pyramid sampler, which takes most of its steps at reduced resolution."""

    steps: tuple[Count, ...] = (20, 20, 20)
    guidance: Guidance = 5.0  # diffusers' guidance scale; 1 is none
    solver: Solver = "unipc"  # the ODE solver within each stage
    solver_settings: SolverSettings | None = None  # further arguments of diffusers' scheduler, such as solver_order
    zero_star: ZeroStar | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.zero_star and (self.guidance == 1 or self.idle >= self.steps[0]):
            raise UserError(f"zero_star needs guidance above 1 and fewer than {self.steps[0]} idle_steps; set those")

    @property
    def idle(self) -> int:
        return self.zero_star.idle_steps if self.zero_star else 0

    @property
    def calls(self) -> int:
        return (sum(self.steps) - self.idle) * (1 if self.guidance == 1 else 2)

    def sample(self, velocity: Velocity, shape: Sequence[int], draws: Draws) -> Tensor:
        scheduler = scheduler_of(
            HeliosScheduler, self.solver_settings, **self.stock_schedule(), scheduler_type=self.solver
        )
        x = None
        for k, steps in enumerate(self.steps):
            scheduler.set_timesteps(steps, k, mu=self.factor(k, shape))
            x = integrate(velocity, self.pyramid.start(k, x, shape, draws), scheduler, truncated, 0 if k else self.idle)
        assert x is not None
        return x
