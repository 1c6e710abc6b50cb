"""A sampler's settings under the names that stock pipelines share."""

from collections.abc import Sequence
from typing import Any

from lightning_video.diffusion.few_step import Step
from lightning_video.diffusion.flow import LEVELS
from lightning_video.diffusion.samplers import FlowSampler, Sampler, StagedSampler


def step_arguments(sampler: Sampler) -> dict[str, Any]:
    """Return the steps and the guidance as arguments of a stock pipeline's call."""
    if isinstance(sampler, StagedSampler):
        return {"guidance_scale": sampler.guidance, "pyramid_num_inference_steps_list": list(sampler.steps)}
    steps = sampler.steps if isinstance(sampler, FlowSampler) else sampler.calls
    return {"guidance_scale": sampler.guidance, "num_inference_steps": steps}


def listed_levels(grid: Sequence[Step]) -> dict[str, list[float]]:
    """Return the arguments of a scheduler's `set_timesteps` that give these steps."""
    return {"sigmas": [step.sigma for step in grid], "timesteps": [LEVELS * step.time for step in grid]}
