"""Sampling a model that is no run: a base model or an export, with the settings in its own files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_video.backbones.base import Backbone, backbone_of
from lightning_video.backbones.codec import Codec, FrozenCodec
from lightning_video.backbones.export.transformer import CONVERSION
from lightning_video.backbones.helios.stock_samplers import staged_sampler
from lightning_video.backbones.image_encoder import ImageEncoder
from lightning_video.backbones.inherited import inherited
from lightning_video.backbones.pipelines import SCHEDULER, sampler_of
from lightning_video.backbones.stored import MODEL_INDEX, open_weights, pipeline_of, read_config, read_json
from lightning_video.backbones.text import TextEncoder
from lightning_video.backbones.wan.single_source import parsed
from lightning_video.core.batches import ClipFormat
from lightning_video.core.devices import HOST
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.hub import is_hub_id
from lightning_video.core.run_dir import STARTER, RunDir
from lightning_video.diffusion.few_step import StepListSampler
from lightning_video.diffusion.flow_map import FlowMapSampler
from lightning_video.diffusion.history import HistoryWindow
from lightning_video.diffusion.samplers import FlowSampler, Sampler
from lightning_video.engine.networks import Networks
from lightning_video.engine.optim import Optim
from lightning_video.engine.role import Role
from lightning_video.engine.strategy_hooks import StrategyHooks
from lightning_video.methods.base import Regime
from lightning_video.methods.latent import LatentRegime
from lightning_video.methods.opening import regime_from_run
from lightning_video.methods.pretrained import settings_of
from lightning_video.weights.lora import LoraFile

WIDEST_WHOLE = 4096  # a wider transformer, in bf16, leaves a 24 GB GPU no room for its activations


class BaseModel(LatentRegime):
    """A model that only generates. On a GPU it runs in bf16, with its blocks in host memory if it is large."""

    def configure_model(self) -> None:
        role, backbone = self.roles[self.main_role], backbone_of(self.main_config())
        on_gpu, large = self.device.type != "cpu", backbone.width >= WIDEST_WHOLE
        how: dict[str, Any] = {"frozen_dtype": "bfloat16", "offload": large} if on_gpu else {}
        self.precision = "bf16-mixed" if on_gpu else "32-true"
        if not hasattr(self, "networks"):
            roles = {self.main_role: Role(weights=role.weights, base_loras=role.base_loras, **how)}
            with HOST:
                self.networks = Networks(roles, self.part, StrategyHooks(), self.seed, {}, self.device)

    def configure_optimizers(self) -> Any:
        raise UserError("a loaded model cannot be trained; give it to from_pretrained of a regime")

    def export(self, output_dir: str | Path | None = None, format: str = "diffusers") -> Path:
        raise UserError("this model is no run, so there is nothing to export; train it first")


def _is_model(source: str) -> bool:
    if source.startswith(STARTER) or RunDir(folder := absolute(source)).exists():
        return False
    marks = (MODEL_INDEX, "config.json", "transformer/config.json", "export.json")
    if is_hub_id(source):  # a run's path that is mistyped has the form of a Hub id
        return source.partition("/")[0] != "runs"
    return bool(parsed(source)) or any((folder / name).is_file() for name in marks)


def _base_of(export: str, facts: Mapping[str, Any]) -> tuple[str, list[LoraFile]]:
    """Find what an exported LoRA was trained on. Its own files name a local base only by its last folder."""
    if (absolute(export) / CONVERSION).exists():
        raise UserError("this LoRA changes the class of its base; give its run, or export that with format=diffusers")
    if (run := RunDir(absolute(export).parent)).exists():
        if (stored := open_weights(run.source, "transformer")).adapted:
            return stored.adapted.base, [patch.file for patch in stored.patches if not patch.continued]
    elif (facts["base"].startswith(STARTER) or is_hub_id(facts["base"])) and not facts.get("base_loras"):
        return facts["base"], []
    raise UserError(f"{export} is a LoRA for {facts['base']}; give that model's path as run, and add loras={export}")


def _sampler(source: str, base: str, backbone: Backbone, sampling: Mapping[str, Any]) -> Sampler:
    """Rebuild the sampler from the scheduler's config, and from an export's `sampling.json`."""
    record = sampling.get("attention_kwargs", {}).get("sampler", {})
    if "timesteps" in record:
        return StepListSampler(timesteps=record["timesteps"], shift=record["shift"])
    pipeline = pipeline_of(source) or source
    if (scheduler := read_json(pipeline, SCHEDULER)).get("stages", 1) > 1:
        return staged_sampler(scheduler, read_json(pipeline, MODEL_INDEX), sampling)
    if "end" in backbone.takes:
        return FlowMapSampler(steps=sampling.get("num_inference_steps", 4), shift=scheduler.get("shift", 1.0))
    settings: dict[str, Any] = {"steps": 30} | settings_of(base, "model", ("steps", "guidance", "guidance_low"))
    if "num_inference_steps" in sampling:
        names = {"steps": "num_inference_steps", "guidance": "guidance_scale", "guidance_low": "guidance_scale_2"}
        settings = {name: sampling[key] for name, key in names.items() if key in sampling}
    settings |= settings_of(base, "scheduler", ("shift", "solver", "solver_settings"))
    return FlowSampler(
        **settings | (backbone.scheduler_settings(scheduler) or sampler_of(pipeline) if scheduler else {})
    )


def _model(source: str, encoders: Mapping[str, str]) -> BaseModel:
    facts, sampling = read_json(source, "export.json"), read_json(source, "sampling.json")
    is_lora = facts.get("kind", "diffusers") != "diffusers"
    base, below = _base_of(source, facts) if is_lora else (source, [])
    backbone = backbone_of(read_config(base, "transformer"))
    weights = {name: encoders.get(name) or inherited(base, f"{name}.weights") for name in ("codec", "text")}
    if not all(weights.values()):
        raise UserError(f"'{base}' has no VAE and text encoder beside it; give codec.weights and text.weights")
    codec, history = Codec(weights=weights["codec"]), "history" in backbone.takes
    text = settings_of(base, "text", ("length", "negative"))
    text |= {"weights": weights["text"], "prefix": facts.get("prefix", "")}
    own = {"length": "max_sequence_length", "negative": "negative_prompt"}
    text |= {name: sampling[key] for name, key in own.items() if key in sampling}
    window = settings_of(base, "window", ("chunk", "long", "mid", "short"))
    window |= {} if history else settings_of(base, "model", ("chunk",))
    if "history_sizes" in sampling:
        window = dict(zip(("long", "mid", "short"), sampling["history_sizes"], strict=True))
        window["chunk"] = sampling["num_latent_frames_per_chunk"]
    elif "num_frames" in sampling:
        window["chunk"] = sampling["num_frames"] // FrozenCodec(codec).time_stride + 1
    reader = inherited(base, "image_encoder.weights")
    model = BaseModel(
        {"transformer": Role(weights=base, base_loras=tuple(below), optim=Optim())},
        _sampler(source, base, backbone, sampling),
        codec,
        TextEncoder(**text),
        HistoryWindow(**window),
        history=history,
        image_encoder=ImageEncoder(weights=reader) if reader else None,
    )
    *size, fps = (384, 640, 24) if history else (480, 832, 16)  # as Helios and Wan 2.1 are published
    size = [sampling["height"], sampling["width"]] if "width" in sampling else inherited(base, "model.one_size") or size
    model.clip_format = ClipFormat(*size, facts.get("fps") or inherited(base, "model.fps") or fps)  # type: ignore[call-arg]
    model.trained_format, model.loaded = model.clip_format, True
    model.result.own_loras = (LoraFile(path=source),) * is_lora
    return model


def regime_from(source: str | Path, trust: bool, ema: bool | None, **encoders: str) -> tuple[Regime, RunDir | None]:
    """Build the regime of a run, a base model or an export, without weights. Only a run has a directory.

    Args:
        encoders: The weights of the `codec` and the `text` encoder, for a model that has none beside it.
    """
    if not _is_model(str(source)):
        for name in encoders:
            raise UserError(f"{name}.weights is the run's own; remove it")
        return regime_from_run(source, trust, ema)
    if ema is not None:
        raise UserError(f"ema chooses among a run's weights, and {source} is no run; remove it")
    with about("run"):
        return _model(str(source), encoders), None
