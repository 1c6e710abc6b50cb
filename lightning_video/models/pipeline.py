"""Export as a stock diffusers pipeline that samples as our sampler does."""

import inspect
from pathlib import Path
from typing import Any, NamedTuple

from diffusers import HeliosDMDScheduler, HeliosPipeline, HeliosPyramidPipeline, HeliosScheduler, WanPipeline
from torch import nn

from lightning_video.core.errors import UserError
from lightning_video.models.codec import FrozenCodec
from lightning_video.models.text import FrozenText
from lightning_video.ops.few_step import FewStepSampler, StepListSampler
from lightning_video.ops.flow import DynamicShift, Shift, token_count
from lightning_video.ops.samplers import FlowSampler, PyramidSampler, Sampler, StagedSampler, WanSampler

# The stock pipeline takes a Cholesky factor that does not exist at gamma = 1/3.
STOCK_GAMMA = 0.333333


class StockSampler(NamedTuple):
    scheduler: Any
    arguments: dict[str, Any]  # of the pipeline's call


def _shift_config(shift: Shift, tokens: int) -> dict[str, Any]:
    """Stock reads these from the scheduler's config. A constant shift is a dynamic one with a level line."""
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


def stock_sampler(sampler: Sampler, shape: tuple[int, ...]) -> StockSampler:
    """The scheduler and arguments with which stock diffusers reproduces `sampler`, or a refusal."""
    arguments: dict[str, Any] = {"guidance_scale": sampler.guidance}
    if isinstance(sampler, StepListSampler):
        raise UserError(
            "regime.sampler is a StepListSampler, which no stock pipeline can reproduce; export a LoRA run with "
            "format=lora or format=comfyui, or distil with a FewStepSampler"
        )
    if isinstance(sampler, WanSampler):
        return StockSampler(sampler.scheduler(shape), arguments | {"num_inference_steps": sampler.steps})
    if isinstance(sampler, FlowSampler):
        config = {"stages": 1, "stage_range": [0, 1], **_shift_config(sampler.shift, token_count(shape))}
        arguments["num_inference_steps"] = sampler.steps
    else:
        assert isinstance(sampler, FewStepSampler | PyramidSampler)
        config = _staged_config(sampler, shape)
        arguments["pyramid_num_inference_steps_list"] = list(sampler.steps)
    if isinstance(sampler, PyramidSampler) and sampler.zero_star is not None:
        if max(shape[-2:]) <= 2**sampler.pyramid.stages:
            raise UserError(
                "regime.sampler.zero_star makes the stock pipeline fail where the coarsest stage is a single patch; "
                "train at a larger data.size, or without it"
            )
        arguments |= {"use_zero_init": sampler.idle > 0, "zero_steps": max(sampler.idle - 1, 0)}
    kind = HeliosDMDScheduler
    if not isinstance(sampler, FewStepSampler):
        kind, config["scheduler_type"] = HeliosScheduler, sampler.solver
    elif sampler.amplify:
        arguments["is_amplify_first_chunk"] = True
    scheduler = kind(**{name: value for name, value in config.items() if name in inspect.signature(kind).parameters})
    scheduler.register_to_config(**config)  # the pipelines read more from it than it takes
    return StockSampler(scheduler, arguments)


def save_pipeline(
    folder: Path, transformer: nn.Module, codec: FrozenCodec, text: FrozenText, sampler: StockSampler
) -> None:
    parts = {
        "tokenizer": text.tokenizer,
        "text_encoder": text.model,
        "vae": codec.vae,
        "scheduler": sampler.scheduler,
        "transformer": transformer,
    }
    if "stages" not in sampler.scheduler.config:
        pipeline = WanPipeline(**parts)
    elif sampler.scheduler.config.stages == 1:
        pipeline = HeliosPipeline(**parts)
    else:
        distilled, zero_star = isinstance(sampler.scheduler, HeliosDMDScheduler), "zero_steps" in sampler.arguments
        pipeline = HeliosPyramidPipeline(**parts, is_distilled=distilled, is_cfg_zero_star=zero_star)
    pipeline.save_pretrained(folder)
