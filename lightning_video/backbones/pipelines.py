"""What the pipeline around a transformer says of it: its scheduler, and whether it can be trained here."""

import inspect
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import diffusers

from lightning_video.backbones.helios.from_wan import HISTORY_PATCHES, helios_config
from lightning_video.backbones.provenance import regime_of
from lightning_video.backbones.published import published_config
from lightning_video.backbones.stored import record_of, root_of, stored_config
from lightning_video.backbones.wan.backbone import WAN
from lightning_video.core.errors import UserError
from lightning_video.core.hub import HubId, UnreachableError, is_hub_id
from lightning_video.core.run_dir import RunDir
from lightning_video.diffusion.samplers import SolverSettings

MODEL_INDEX, SCHEDULER = "model_index.json", "scheduler/scheduler_config.json"
_SCHEDULERS = ("UniPCMultistepScheduler", "FlowMatchEulerDiscreteScheduler", "HeliosScheduler")
_TI2V_CHANNELS = 48


class DamagedSettingsError(UserError):
    """Going on without them would train with other settings than the model's."""


def read_json(source: str, name: str) -> dict[str, Any]:
    """A file of a diffusers folder. Empty if it is absent, or is of a published model that is out of reach."""
    try:
        path = root_of(source, [name, MODEL_INDEX, "config.json"]) / name
    except UnreachableError:
        if published_config(source, "vae") is None:
            raise
        return {}
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise DamagedSettingsError(f"weights: {path} cannot be read ({error}); restore it") from error


def pipeline_of(source: str) -> str | None:
    """`source` if it is a diffusers pipeline, or else the pipeline that it is a subfolder of."""
    if is_hub_id(source) and published_config(source, "vae") is not None:
        return str(HubId.of(source).whole)
    around = str(HubId.of(source).whole if is_hub_id(source) else root_of(source).parent)
    if read_json(source, MODEL_INDEX):
        return source
    return around if read_json(source, "config.json") and read_json(around, MODEL_INDEX) else None


def sampler_of(pipeline: str) -> dict[str, Any]:
    """The settings with which a `FlowSampler` samples as the pipeline's scheduler does."""
    config = read_json(pipeline, SCHEDULER)
    if (name := config.get("_class_name")) not in _SCHEDULERS:
        return _levels(config)
    defaults = inspect.signature(getattr(diffusers, name)).parameters
    known = SolverSettings.__annotations__.keys() & defaults.keys() & config.keys()
    changed = {key: config[key] for key in sorted(known) if config[key] != defaults[key].default}
    return _levels(config) | {"solver_settings": changed if _levels(config) and changed else None}


def _levels(config: dict[str, Any]) -> dict[str, Any]:
    """The shift and solver, if the scheduler takes many steps at one size."""
    kind = config.get("_class_name")
    if kind == "HeliosScheduler" and config.get("stages") == 1:
        names = {"kind": "time_shift_type", "base_tokens": "base_image_seq_len", "max_tokens": "max_image_seq_len"}
        names |= {"base_shift": "base_shift", "max_shift": "max_shift"}
        dynamic = {name: config[key] for name, key in names.items() if key in config}
        level = dynamic.get("kind") == "linear" and dynamic.get("base_shift", 0) == dynamic.get("max_shift")
        shift = dynamic["base_shift"] if level else dynamic
        return {
            "shift": shift if config.get("use_dynamic_shifting") else 1.0,
            "solver": config.get("scheduler_type", "unipc"),
        }
    if kind == "FlowMatchEulerDiscreteScheduler" and not config.get("stochastic_sampling"):
        return {"shift": config.get("shift", 1.0), "solver": "euler"}
    return {"shift": config["flow_shift"], "solver": "unipc"} if "flow_shift" in config else {}


def _exists(source: str) -> bool:
    """A run that trained in full no longer needs its base."""
    with suppress(UserError):
        return bool(source and (record_of(source) or stored_config(source, "transformer")))
    return False


def check_trainable(source: str) -> None:
    """Refuse the Wan models that have the class and shapes of Wan 2.1, but are not called as it is."""
    while (record := record_of(source)) is not None:
        if not _exists(source := RunDir.open(source).pinned(regime_of(source)[record["product"]]["weights"] or "")):
            return
    flags, config = read_json(pipeline_of(source) or source, MODEL_INDEX), stored_config(source, "transformer")
    if flags.get("expand_timesteps") or (config.get("_class_name"), config.get("in_channels")) == (WAN, _TI2V_CHANNELS):
        raise UserError(
            f"'{source}' is Wan 2.2 TI2V-5B, whose timestep for each token (expand_timesteps) is not supported; "
            "give a Wan 2.1 T2V model"
        )
    if config.get("_class_name") == WAN:
        helios_config(config)  # which refuses image-to-video models
    if flags.get("boundary_ratio") is not None or Path(source.partition("@")[0]).name.casefold() == "transformer_2":
        raise UserError(
            f"'{source}' is one of Wan 2.2's two experts, which training on all noise levels would spoil; "
            "give a Wan 2.1 T2V model"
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
