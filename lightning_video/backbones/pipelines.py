"""Reading a transformer's pipeline: its scheduler's settings, and whether it can be trained here."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import diffusers

from lightning_video.backbones.helios.from_wan import HISTORY_PATCHES
from lightning_video.backbones.provenance import regime_of
from lightning_video.backbones.stored import MODEL_INDEX, pipeline_of, read_config, read_json, record_of, stored_config
from lightning_video.backbones.wan.architecture import WAN
from lightning_video.core.errors import UserError
from lightning_video.core.run_dir import RunDir
from lightning_video.diffusion.samplers import SolverSettings

SCHEDULER = "scheduler/scheduler_config.json"
_SCHEDULERS = ("UniPCMultistepScheduler", "FlowMatchEulerDiscreteScheduler", "HeliosScheduler")


def sampler_of(pipeline: str) -> dict[str, Any]:
    """Return the `FlowSampler` settings that match the pipeline's scheduler."""
    config = read_json(pipeline, SCHEDULER)
    if config.get("_class_name") not in _SCHEDULERS:
        return _levels(config)
    return _levels(config) | {"solver_settings": solver_settings(config) if _levels(config) else None}


def solver_settings(config: Mapping[str, Any]) -> Any:
    """Return the `SolverSettings` in which a scheduler's config differs from its class's defaults, or None."""
    defaults = inspect.signature(getattr(diffusers, config["_class_name"])).parameters
    known = SolverSettings.__annotations__.keys() & defaults.keys() & config.keys()
    return {key: config[key] for key in sorted(known) if config[key] != defaults[key].default} or None


def dynamic_shift(config: Mapping[str, Any]) -> Any:
    """Return the shift in a Helios scheduler's config: a `DynamicShift`'s settings, a constant, or None."""
    names = {"kind": "time_shift_type", "base_tokens": "base_image_seq_len", "max_tokens": "max_image_seq_len"}
    names |= {"base_shift": "base_shift", "max_shift": "max_shift"}
    dynamic = {name: config[key] for name, key in names.items() if key in config}
    level = dynamic.get("kind") == "linear" and dynamic.get("base_shift", 0) == dynamic.get("max_shift")
    return (dynamic["base_shift"] if level else dynamic) if config.get("use_dynamic_shifting") else None


def _levels(config: dict[str, Any]) -> dict[str, Any]:
    """Return the shift and solver of a many-step, single-stage scheduler, and nothing for any other."""
    kind = config.get("_class_name")
    if kind == "HeliosScheduler" and config.get("stages") == 1:
        shift = dynamic_shift(config)
        return {"shift": 1.0 if shift is None else shift, "solver": config.get("scheduler_type", "unipc")}
    if kind == "FlowMatchEulerDiscreteScheduler" and not config.get("stochastic_sampling"):
        return {"shift": config.get("shift", 1.0), "solver": "euler"}
    return {"shift": config["flow_shift"], "solver": "unipc"} if "flow_shift" in config else {}


def _exists(source: str) -> bool:
    """Whether `source` can still be opened. The base of a fully trained run may have been deleted."""
    with suppress(UserError):
        return bool(source and (record_of(source) or stored_config(source, "transformer")))
    return False


def check_trainable(source: str, trained_as: Mapping[str, Any]) -> None:
    """Refuse a Wan 2.2 model where it would be called as Wan 2.1 is. `trained_as` is the config of the network."""
    while (record := record_of(source)) is not None:
        if not _exists(source := RunDir.open(source).pinned(regime_of(source)[record["product"]]["weights"] or "")):
            return
    if read_config(source, "transformer").get("expand_timesteps") and not trained_as.get("expand_timesteps"):
        raise UserError(
            f"'{source}' is Wan 2.2 TI2V-5B, whose timestep for each token (expand_timesteps) would be lost here; "
            "train it from its own folder with +experiment=wan"
        )
    has_experts = read_json(pipeline_of(source) or source, MODEL_INDEX).get("boundary_ratio") is not None
    is_second = Path(source.partition("@")[0]).name.casefold() == "transformer_2"
    if (has_experts or is_second) and not trained_as.get("boundary_ratio"):
        raise UserError(
            f"'{source}' is one of Wan 2.2's two experts, which training on all noise levels would spoil; "
            "give the pipeline with both, and choose one with regime.experts=high or low"
        )


def lacks_history(source: str) -> bool:
    """Whether the history convolutions that these weights open with have never been trained."""
    if (record := record_of(source)) is None:
        return stored_config(source, "transformer").get("_class_name") == WAN
    regime = regime_of(source)
    if regime.get("history") is False or regime.get("overlap") is not None:
        return True
    if any(name.partition(".")[0] in HISTORY_PATCHES for name in record["tensors"]):
        return False
    return lacks_history(RunDir.open(source).pinned(regime[record["product"]]["weights"]))
