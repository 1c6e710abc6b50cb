"""Changing a run's sampler for one video."""

import dataclasses
from typing import Any, cast

from lightning_video.core.errors import UserError
from lightning_video.diffusion.samplers import Sampler, StagedSampler


def _steps(sampler: Any, steps: int | tuple[int, ...]) -> dict[str, Any]:
    if isinstance(sampler, StagedSampler):
        return {"steps": (steps,) * sampler.pyramid.stages if isinstance(steps, int) else steps}
    if not isinstance(steps, int):
        raise UserError(f"steps={list(steps)} is for the stages of a pyramid, and this model has none; give one number")
    if not hasattr(sampler, "timesteps"):
        return {"steps": steps}
    return {"timesteps": sampler.with_steps(steps).timesteps}


def overridden(
    sampler: Sampler, steps: int | tuple[int, ...] | None, guidance: float | None, shift: float | None
) -> Sampler:
    """Return `sampler` with those of these settings that are not None. One guidance holds for both experts."""
    own, changes = cast(Any, sampler), {} if steps is None else _steps(sampler, steps)
    has = {field.name for field in dataclasses.fields(own)}
    if guidance is not None and "guidance" in has:
        changes |= {"guidance": guidance, "guidance_low": None} | ({"zero_star": None} if guidance == 1 else {})
    elif guidance not in (None, sampler.guidance):
        raise UserError(f"guidance={guidance:g}: this model was distilled to sample without guidance; remove it")
    if shift is not None:
        changes |= {"shift": shift, "count": "stock", "frames": None}  # the last two belong to a dynamic shift
    return cast(Sampler, dataclasses.replace(own, **{name: value for name, value in changes.items() if name in has}))
