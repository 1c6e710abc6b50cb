"""How a model was sampled, in terms that other tools share: for `sampling.json`, and in words for the card."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_video.backbones.export.card import code, table
from lightning_video.backbones.export.step_scheduler import ROUNDING
from lightning_video.backbones.text import FrozenText
from lightning_video.diffusion.few_step import FewStepSampler, StepListSampler
from lightning_video.diffusion.flow import LEVELS, shift_at, shifted
from lightning_video.diffusion.flow_map import FlowMapSampler
from lightning_video.diffusion.samplers import FlowSampler, PyramidSampler, Sampler, WanSampler


def _comfyui_scheduler(sigmas: Sequence[float], shift: float, tolerance: float) -> str | None:
    """Name the ComfyUI scheduler that gives these sigmas, if any. They are compared before the shift."""
    count, least = len(sigmas), shifted(1 / LEVELS, shift)
    spacings = {
        "simple": [1 - j * LEVELS // count / LEVELS for j in range(count)],
        "normal": [1 - (1 - least) * j / max(count - 1, 1) for j in range(count)],
    }
    own = [shifted(sigma, 1 / shift) for sigma in sigmas]
    errors = {name: max(abs(a - b) for a, b in zip(own, each, strict=True)) for name, each in spacings.items()}
    return nearest if errors[nearest := min(errors, key=errors.__getitem__)] <= tolerance else None


def _comfyui(sampler: Sampler, shape: Sequence[int], shift: float | None) -> dict[str, Any]:
    """Return the sampler's settings under ComfyUI's names. Without a `shift`, no scheduler is named."""
    if isinstance(sampler, StepListSampler):
        name, sigmas, tolerance = "lcm", [step.sigma for step in sampler.grid(shape)], ROUNDING
    else:
        assert isinstance(sampler, WanSampler)
        sampler.set_timesteps(scheduler := sampler.scheduler(shape), shape)
        name, sigmas = "euler" if sampler.solver == "euler" else "uni_pc_bh2", scheduler.sigmas[:-1].tolist()
        tolerance = 2 / LEVELS  # "simple" keeps to whole timesteps
    return {
        "steps": len(sigmas),
        "cfg": sampler.guidance,
        "sampler_name": name,
        "scheduler": shift and _comfyui_scheduler(sigmas, shift, tolerance),
        "shift": shift,
        "sigmas": [*(round(sigma, 6) for sigma in sigmas), 0.0],
    }


def sampling_record(
    sampler: Sampler, shape: Sequence[int], history: bool, comfyui_shifts: bool = True
) -> dict[str, Any]:
    """Describe a sampler at `shape`, resolving any dynamic shift. A pyramid has steps and a shift for each stage."""
    record: dict[str, Any]
    if isinstance(sampler, FewStepSampler | PyramidSampler):
        shifts = [sampler.factor(k, shape) for k in range(len(sampler.steps))]
        record = {"steps": list(sampler.steps), "shift": shifts, "pyramid_shift": sampler.pyramid.shift}
    elif isinstance(sampler, StepListSampler):
        record = {"steps": sampler.calls, "shift": sampler.factor(shape), "timesteps": list(sampler.timesteps)}
    else:
        assert isinstance(sampler, FlowSampler | FlowMapSampler)
        record = {"steps": sampler.steps, "shift": shift_at(sampler.shift, shape)}
    if isinstance(sampler, FlowSampler | PyramidSampler):
        record["solver"] = sampler.solver
    if low := getattr(sampler, "guidance_low", None):
        record["guidance_low"] = low
    comfyui = (
        None
        if history or isinstance(sampler, FlowMapSampler)
        else _comfyui(sampler, shape, record["shift"] if comfyui_shifts else None)
    )
    return record | {"guidance": sampler.guidance, "comfyui": comfyui}


def as_argument(record: Mapping[str, Any]) -> dict[str, Any]:
    """Nest the record under an argument that pipelines ignore, as `sampling.json` is unpacked into their call."""
    return {"attention_kwargs": {"sampler": record}}


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    return value if isinstance(value, str) else f"{value:g}"


def _handover(record: Mapping[str, Any]) -> str:
    """Say at which step the second expert takes over, since ComfyUI divides the two by step and not by noise level."""
    step = sum(sigma >= record["boundary"] for sigma in record["comfyui"]["sigmas"])
    low = record.get("guidance_low", record["guidance"]) if record["guidance"] > 1 else 1
    return (
        "Give each expert a `KSamplerAdvanced` with these settings. The high-noise one has "
        f"`end_at_step` {step} and `return_with_leftover_noise` on. The low-noise one has `start_at_step` {step}, "
        f"`add_noise` off and `cfg` {low:g}."
    )


def _comfyui_notes(record: Mapping[str, Any], format: str, files: Sequence[str]) -> list[str]:
    settings, has_experts = record["comfyui"], "boundary" in record
    each, model = "each" if len(files) > 1 else "it", "the expert of its name" if has_experts else "the base model"
    lora = f"Put {' and '.join(map(code, files))} in `models/loras`, and load {each} on {model} at strength 1. "
    if settings is None:
        unfit = "It was trained with history, which ComfyUI's sampler lacks, so no settings there sample it as trained."
        return [lora * (format == "comfyui") + unfit]
    rows = {
        "`ModelSamplingSD3`: `shift`": settings["shift"],
        **{f"`KSampler`: `{name}`": settings[name] for name in ("steps", "cfg", "sampler_name", "scheduler")},
        "Noise levels": settings["sigmas"],
    }
    notes = [
        (lora if format == "comfyui" else "A LoRA run exports a file for ComfyUI with `format=comfyui`. ")
        + "ComfyUI itself was not run: these are the sampler's settings under its names.",
        table({name: _shown(value) for name, value in rows.items() if value is not None}),
    ]
    if has_experts:
        notes.append(_handover(record))
    if settings["scheduler"] is None:
        notes.append("No `scheduler` has these noise levels. Use `SamplerCustom`, and give them in `ManualSigmas`.")
    return notes


def sampling_notes(
    record: Mapping[str, Any], text: FrozenText, format: str, files: Sequence[str], triggers: Sequence[str] = ()
) -> list[str]:
    names = [
        name
        for name in ("steps", "guidance", "guidance_low", "shift", "pyramid_shift", "solver", "timesteps")
        if name in record
    ]
    notes = ["## Settings", table({name.capitalize().replace("_", " "): _shown(record[name]) for name in names})]
    if isinstance(record["steps"], list):
        notes.append("Steps and shift are those of each pyramid stage of a chunk, coarse first.")
    if "timesteps" in record:
        notes.append("The timesteps are given before the shift. Each step after the first starts from fresh noise.")
    if boundary := record.get("boundary"):
        notes.append(
            f"The high-noise expert takes the steps at a noise level of {boundary:g} or more, after the shift."
        )
    if text.prefix:
        notes.append(f"Begin each prompt with {code(text.prefix)}, as its captions did.")
    notes += [f"The trigger {code(each.strip(' ,'))} began the captions of one of its sources." for each in triggers]
    if record["guidance"] > 1:
        notes.append(f"The negative prompt is {code(text.negative) if text.negative.strip() else 'empty'}.")
    if record["comfyui"] is not None or format == "comfyui":
        notes += ["## In ComfyUI", *_comfyui_notes(record, format, files)]
    return [*notes, "## In diffusers"]
