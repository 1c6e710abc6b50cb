"""The stock Helios pipeline, scheduler and arguments that sample as each of our samplers does."""

from collections.abc import Mapping
from typing import Any

from diffusers import (
    FlowMatchEulerDiscreteScheduler,
    HeliosDMDScheduler,
    HeliosPipeline,
    HeliosPyramidPipeline,
    HeliosScheduler,
)

from lightning_video.backbones.base import StockSampler
from lightning_video.backbones.export.samplers import listed_levels, step_arguments
from lightning_video.backbones.export.step_scheduler import time_differs_from_sigma
from lightning_video.backbones.pipelines import dynamic_shift, solver_settings
from lightning_video.core.errors import UserError
from lightning_video.diffusion.few_step import FewStepSampler, StepListSampler
from lightning_video.diffusion.flow import DynamicShift, Shift, token_count
from lightning_video.diffusion.pyramid import Pyramid
from lightning_video.diffusion.samplers import (
    FlowSampler,
    PyramidSampler,
    Sampler,
    StagedSampler,
    ZeroStar,
    scheduler_of,
)

# The stock pipeline takes a Cholesky factor that does not exist at gamma = 1/3.
STOCK_GAMMA = 0.333333


def _shift_config(shift: Shift, tokens: int) -> dict[str, Any]:
    """Express a shift as a stock scheduler's config. A constant shift becomes a dynamic one with zero slope."""
    if shift is None:
        return {"use_dynamic_shifting": False}
    if not isinstance(shift, DynamicShift):
        shift = DynamicShift(base_shift=shift, max_shift=shift)
    if shift.factor(tokens) != shift.uncapped(tokens):
        raise UserError(
            f"regime.sampler.shift is capped at {shift.factor(tokens):g} for {tokens} tokens, and the stock pipeline "
            "has no cap, so it would sample differently; use a linear or constant shift"
        )
    return {
        "use_dynamic_shifting": True,
        "time_shift_type": shift.kind,
        "base_image_seq_len": shift.base_tokens,
        "max_image_seq_len": shift.max_tokens,
        "base_shift": shift.base_shift,
        "max_shift": shift.max_shift,
    }


def _staged_config(sampler: StagedSampler, shape: tuple[int, ...]) -> dict[str, Any]:
    if sampler.count != "stock" and isinstance(sampler.shift, DynamicShift):
        raise UserError(
            "regime.sampler.count=stage takes the dynamic shift at each stage's own size, which the stock pipeline "
            "cannot do; train with regime.sampler.count=stock"
        )
    shift = _shift_config(sampler.shift, sampler.tokens(len(sampler.steps) - 1, shape))
    return sampler.stock_schedule() | shift | {"gamma": min(sampler.pyramid.gamma, STOCK_GAMMA)}


def _helios_scheduler(sampler: Sampler, config: dict[str, Any]) -> Any:
    if isinstance(sampler, FlowSampler | PyramidSampler):
        config = config | {"scheduler_type": sampler.solver}
        scheduler = scheduler_of(HeliosScheduler, sampler.solver_settings, **config)
    else:
        scheduler = scheduler_of(HeliosDMDScheduler, None, **config)
    scheduler.register_to_config(**config)  # the pipelines read more from it than it takes
    return scheduler


def stock_sampler(sampler: Sampler, shape: tuple[int, ...]) -> StockSampler:
    """Return the stock pipeline, scheduler and arguments that reproduce `sampler`, or raise if none do."""
    arguments = step_arguments(sampler)
    if isinstance(sampler, StepListSampler):
        levels = listed_levels(grid := sampler.grid(shape))
        scheduler = FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
        arguments["sigmas"] = levels["sigmas"]
        return StockSampler(HeliosPipeline, {}, scheduler, arguments, levels if time_differs_from_sigma(grid) else None)
    if isinstance(sampler, FlowSampler):
        config = {"stages": 1, "stage_range": [0, 1], **_shift_config(sampler.shift, token_count(shape))}
        return StockSampler(HeliosPipeline, {}, _helios_scheduler(sampler, config), arguments)
    assert isinstance(sampler, FewStepSampler | PyramidSampler)
    scheduler = _helios_scheduler(sampler, _staged_config(sampler, shape))
    if isinstance(sampler, PyramidSampler) and sampler.zero_star is not None:
        if max(shape[-2:]) <= 2**sampler.pyramid.stages:
            raise UserError(
                "regime.sampler.zero_star makes the stock pipeline fail where the coarsest stage is a single patch; "
                "train at a larger data.size, or without it"
            )
        arguments |= {"use_zero_init": sampler.idle > 0, "zero_steps": max(sampler.idle - 1, 0)}
    if isinstance(sampler, FewStepSampler) and sampler.amplify:
        arguments["is_amplify_first_chunk"] = True
    flags = {"is_distilled": isinstance(sampler, FewStepSampler), "is_cfg_zero_star": "zero_steps" in arguments}
    return StockSampler(HeliosPyramidPipeline, flags, scheduler, arguments)


def staged_sampler(scheduler: Mapping[str, Any], index: Mapping[str, Any], arguments: Mapping[str, Any]) -> Sampler:
    """Invert `stock_sampler` for a pyramid, from its scheduler's config, `model_index.json` and call arguments."""
    gamma, is_distilled = scheduler.get("gamma", STOCK_GAMMA), scheduler["_class_name"] == HeliosDMDScheduler.__name__
    pyramid = Pyramid(
        stages=(stages := scheduler["stages"]),
        ranges=scheduler.get("stage_range"),
        gamma=gamma if gamma < STOCK_GAMMA else 1 / 3,
        shift=scheduler.get("shift", 1.0),
    )
    steps = arguments.get("pyramid_num_inference_steps_list", [2 if is_distilled else 20] * stages)
    shared: dict[str, Any] = {"pyramid": pyramid, "steps": steps, "shift": dynamic_shift(scheduler)}
    if is_distilled:
        return FewStepSampler(**shared, amplify=arguments.get("is_amplify_first_chunk", False))
    idle = (arguments.get("zero_steps", 1) + 1) * arguments.get("use_zero_init", True)
    return PyramidSampler(
        **shared,
        guidance=arguments.get("guidance_scale", 5.0),
        solver=scheduler.get("scheduler_type", "unipc"),
        solver_settings=solver_settings(scheduler),
        zero_star=ZeroStar(idle_steps=idle) if "zero_steps" in arguments or index.get("is_cfg_zero_star") else None,
    )
