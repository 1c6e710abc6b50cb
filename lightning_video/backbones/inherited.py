"""Defaults that follow from `weights`: a model brings its codec, text encoder, window and scheduler with it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_video.backbones.as_trained import as_trained
from lightning_video.backbones.base import Backbone, backbone_of, kind_of
from lightning_video.backbones.codec import TIME_STRIDE
from lightning_video.backbones.pipelines import SCHEDULER, sampler_of
from lightning_video.backbones.provenance import regime_of
from lightning_video.backbones.published import NEGATIVE_PROMPT, published_config
from lightning_video.backbones.stored import (
    DamagedSettingsError,
    pipeline_of,
    read_config,
    read_json,
    root_of,
    stored_config,
)
from lightning_video.backbones.wan.single_file import ENCODERS, single_files
from lightning_video.core.building import TARGET
from lightning_video.core.checkpoint_file import check_format
from lightning_video.core.errors import UserError
from lightning_video.core.hub import is_hub_id
from lightning_video.core.run_dir import STARTERS, RunDir

TOKEN_TEXT = "text.json"  # in the export of a token stage: how its texts are written
_PUBLISHED: dict[str, Any] = {
    "negative_prompt": NEGATIVE_PROMPT,
    "max_sequence_length": 512,
    "num_latent_frames_per_chunk": 9,
    "history_sizes": [16, 2, 1],
}


def _of_run(source: str, key: str) -> Any:
    run, regime = RunDir.open(source), regime_of(source)
    if key.startswith("scheduler."):  # read the many-step sampler, since a student's has other settings
        sampler = regime.get("teacher_sampler") or regime.get("sampler") or {}
        return sampler.get(key.partition(".")[2]) if "solver" in sampler and "pyramid" not in sampler else None
    if key.startswith("data."):  # the starters' size and rate say nothing of what suits your footage
        data, record = run.read_config()["data"], run.record()
        # A token stage's own format has the rate of what it generates.
        rates = {"transformer": record["clip_format"][2], "token_transformer": data.get("fps")}
        if record["part"] not in rates or run.path.is_relative_to(STARTERS):
            return None
        kind = str(data.get("_target_")).rpartition(".")[2]
        if key == "data.fps":
            return None if kind == "DemoWorld" else rates[record["part"]]
        return data["size"] if kind == "VideoFolder" else None
    value: Any = as_trained(run, only=[key.removesuffix(".weights")])
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return run.needed(value) if key.endswith(".weights") and value is not None else value


def _of_token_export(source: str, root: Path, key: str) -> Any:
    text = json.loads((root / TOKEN_TEXT).read_bytes()) if (root / TOKEN_TEXT).exists() else {"format": 1}
    check_format(text.pop("format", None), 1, root / TOKEN_TEXT)
    own = {f"text.{name}": value for name, value in text.items()}
    return (own | {"codec.weights": source, "text.weights": source}).get(key)


def _backbone(source: str) -> Backbone | None:
    """Return the backbone of `source`, or None if it has only encoders. A published model needs no Hub request."""
    with suppress(UserError):
        known = published_config(source, "transformer") if is_hub_id(source) else None
        return backbone_of(known or stored_config(source, "transformer"))
    return None


def _chunk(source: str, frames: int) -> int:
    return frames // int(getattr(kind_of(read_json(source, "vae/config.json")), "time_stride", TIME_STRIDE)) + 1


def _of_pipeline(given: str, key: str) -> Any:
    if key == "image_encoder" and (weights := _of_pipeline(given, "image_encoder.weights")):
        return {TARGET: "lightning_video.options.ImageEncoder", "weights": weights}
    if key in ENCODERS and (single := single_files(given)):
        return single.source_of(ENCODERS[key])
    if (source := pipeline_of(given)) is None:
        root = root_of(given, [TOKEN_TEXT, "token_transformer/config.json"])
        return _of_token_export(given, root, key) if (root / "token_transformer").is_dir() else None
    backbone = _backbone(given)
    if key.startswith("scheduler."):
        special = backbone.scheduler_settings(read_json(source, SCHEDULER)) if backbone else {}
        return (special or sampler_of(source)).get(key.partition(".")[2])
    usual = backbone.defaults() if backbone else {}
    sampling = {name: usual.get(name, value) for name, value in _PUBLISHED.items()}
    is_ours = not (is_hub_id(source) and published_config(source, "vae"))
    if key == "data.fps":
        return read_json(source, "export.json").get("fps") if is_ours else None
    if is_ours and (own := read_json(source, "sampling.json")):
        sampling |= {"num_latent_frames_per_chunk": _chunk(source, own.get("num_frames", 33))} | own
    return {
        "codec.weights": source,
        "text.weights": source,
        "text.length": sampling["max_sequence_length"],
        "text.negative": sampling["negative_prompt"],
        "text.dropped": "",
        "sampler.steps": sampling.get("num_inference_steps"),
        "sampler.guidance": sampling.get("guidance_scale"),
        "window.chunk": sampling["num_latent_frames_per_chunk"],
        **dict(zip(("window.long", "window.mid", "window.short"), sampling["history_sizes"], strict=True)),
    }.get(key)


def _has_own_sampling(given: str) -> bool:
    """Whether it is an export, which records the length that it was trained at."""
    if (source := pipeline_of(given)) is None or (is_hub_id(source) and published_config(source, "vae")):
        return False
    return bool(read_json(source, "sampling.json"))


def _of_model(source: str, is_run: bool, name: str) -> Any:
    """Return a model's size, rate or sampling setting: the run's own, or else the publisher's default."""
    # Hydra also asks about an experiment's default weights before it applies the user's, so those are not fetched.
    known = published_config(source, "transformer") if is_hub_id(source) else None
    config = backbone_of(known).in_pipeline({}, set()) if known else read_config(source, "transformer")
    found = backbone_of(config).defaults()
    if name == "chunk" and (is_run or _has_own_sampling(source)):
        return inherited(source, "window.chunk")
    if "history" in backbone_of(config).takes and (not is_run or regime_of(source).get("history", True)):
        found["has_history"] = True
    if "size" in found:
        found["one_size"] = found["size"][0]
    if is_run:
        run = RunDir.open(source)
        regime, data, (*size, fps) = regime_of(source), run.read_config()["data"], run.record()["clip_format"]
        sampler = regime.get("teacher_sampler") or regime.get("sampler") or {}
        own = {key: sampler.get(key) for key in ("steps", "guidance", "guidance_low") if "pyramid" not in sampler}
        own |= {"size": data["size"] if str(data.get("_target_")).endswith("VideoFolder") else size, "one_size": size}
        own |= {"fps": fps, "shift": (regime.get("schedule") or {}).get("shift")}
    else:
        own = {"fps": _of_pipeline(source, "data.fps")}
    return own[name] if own.get(name) is not None else found.get(name)


def inherited(source: Any, key: str) -> Any:
    """Return the setting `key` that `source` was trained with, or None if it is not recorded."""
    if not isinstance(source, str):
        return None
    try:
        is_run = not is_hub_id(source) and RunDir(root_of(source)).exists()
        if key.startswith("model."):
            return _of_model(source, is_run, key.removeprefix("model."))
        return _of_run(source, key) if is_run else _of_pipeline(source, key)
    except DamagedSettingsError:
        raise
    except UserError:  # the check of `weights` itself follows, and refuses them under their own key
        return None
    except (ValueError, TypeError) as error:
        raise UserError(f"weights: sampling.json in {source} cannot be read ({error}); restore or remove it") from error
