"""The noise levels of LTX-2's stock pipelines, and the settings with which those sample as we do."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from diffusers import FlowMatchEulerDiscreteScheduler, LTX2Pipeline

from lightning_video.backbones.base import StockSampler
from lightning_video.backbones.export.samplers import step_arguments
from lightning_video.core.errors import UserError
from lightning_video.core.option import option
from lightning_video.diffusion.few_step import StepListSampler
from lightning_video.diffusion.flow import DynamicShift, shift_at
from lightning_video.diffusion.samplers import Sampler, SolverSettings, WanSampler, scheduler_of

# The fields of a `DynamicShift`, under their names in the scheduler's config.
_NAMES = {
    "kind": "time_shift_type",
    "base_tokens": "base_image_seq_len",
    "max_tokens": "max_image_seq_len",
    "base_shift": "base_shift",
    "max_shift": "max_shift",
}
# For a dry run of the published model, where its own file is out of reach.
_PUBLISHED = {
    "use_dynamic_shifting": True,
    "base_image_seq_len": 1024,
    "base_shift": 0.95,
    "max_shift": 2.05,
    "shift_terminal": 0.1,
}
_ISOLATE = """\
# As in training, the video does not attend to the sound. Without this hook the two are made together.
pipeline.transformer.register_forward_pre_hook(
    lambda _, args, inputs: (args, inputs | {"isolate_modalities": True}), with_kwargs=True
)"""
_NOTES = (
    "The video was trained and validated without sound, with `isolate_modalities=True`. Stock pipelines and ComfyUI "
    "let the two attend to each other, which gives another video from the same noise, so the program's hook turns "
    "that off. The sound's own layers are the base's. Without the hook, the pipeline's `audio` belongs to the video.",
    "`sampling.json` turns off stock's further guidances, which validation did not use: `stg_scale`, "
    "`modality_scale`, `guidance_rescale` and their `audio_` twins. Remove them there for stock's defaults.",
    "`LTX2ImageToVideoPipeline` first compresses its picture with H.264, which training did not. Pass `image_crf=0` "
    "to sample as `generate` does. That pipeline needs the VAE in the same type as the text encoder.",
)


def settings_of(scheduler: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the config of a pipeline's scheduler into a `FlowSampler`'s settings."""
    if scheduler.get("_class_name") not in (None, FlowMatchEulerDiscreteScheduler.__name__):
        return {}
    config = FlowMatchEulerDiscreteScheduler.from_config(dict(scheduler or _PUBLISHED)).config
    shift = config["shift"]
    if config["use_dynamic_shifting"]:
        shift = {field: config[key] for field, key in _NAMES.items()} | {"patch": 1}
        shift |= {"cap": None} if shift["kind"] == "exponential" else {}
    further = {key: config[key] for key in SolverSettings.__annotations__ if config.get(key)}
    return {"shift": shift, "solver": "euler", "solver_settings": further or None}


@option
class Ltx2Sampler(WanSampler):
    """A `FlowSampler` on the noise levels of LTX-2's stock pipelines."""

    def check(self) -> None:
        if self.solver != "euler":
            raise UserError(f"LTX-2's pipelines do not sample with {self.solver}; set sampler.solver=euler")
        if self.steps == 1 and (self.solver_settings or {}).get("shift_terminal"):
            raise UserError("sampler.steps=1 cannot both start at pure noise and end at shift_terminal; raise it")

    def scheduler(self, shape: Sequence[int]) -> Any:
        """Build the stock scheduler. It has no cap, so a capped shift is fixed at its value for this shape."""
        shift, config = self.shift, dict[str, Any](shift=shift_at(self.shift, shape))
        if isinstance(shift, DynamicShift) and (shift.kind == "linear" or shift.cap is None):
            config = {key: getattr(shift, field) for field, key in _NAMES.items()} | {"use_dynamic_shifting": True}
        return scheduler_of(FlowMatchEulerDiscreteScheduler, self.solver_settings, **config)

    def set_timesteps(self, scheduler: Any, shape: Sequence[int]) -> None:
        factor = shift_at(self.shift, shape)
        mu = math.log(factor) if scheduler.config.time_shift_type == "exponential" else factor
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / self.steps, self.steps), mu=mu)


def stock_sampler(sampler: Sampler, shape: Sequence[int]) -> StockSampler:
    """Return the stock pipeline's settings. It takes noise levels in its call, so any step list works."""
    off = {"stg_scale": 0.0, "modality_scale": 1.0, "guidance_rescale": 0.0}
    arguments = step_arguments(sampler) | off
    arguments |= {f"audio_{name}": arguments[name] for name in ("guidance_scale", *off)}
    if isinstance(sampler, Ltx2Sampler):
        scheduler = sampler.scheduler(shape)
    else:
        assert isinstance(sampler, StepListSampler)
        scheduler = FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
        arguments["sigmas"] = [step.sigma for step in sampler.grid(shape)]
    components = ("audio_vae", "vocoder", "processor", "prompt_enhancer", "duration_head")
    return StockSampler(LTX2Pipeline, {}, scheduler, arguments, None, components, _ISOLATE, _NOTES)
