"""Writing the rest of a diffusers pipeline. The files follow the base's, except where the run's sampler differs."""

import inspect
import json
import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import diffusers

from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.base import StockSampler
from lightning_video.backbones.codec import FrozenCodec
from lightning_video.backbones.export.converted import save_part
from lightning_video.backbones.pipelines import SCHEDULER
from lightning_video.backbones.stored import MODEL_INDEX, open_weights, pipeline_of, read_json, record_of, root_of
from lightning_video.backbones.text import FrozenText
from lightning_video.backbones.wan.single_file import single_files
from lightning_video.core.errors import UserError
from lightning_video.core.files import write_json
from lightning_video.core.run_dir import STARTER, RunDir

# Arguments of the schedulers that change nothing in the ways that we sample.
_IDLE = {
    *("beta_start", "beta_end", "beta_schedule", "trained_betas", "rescale_betas_zero_snr", "timestep_spacing"),
    *("steps_offset", "dynamic_thresholding_ratio", "sample_max_value"),
    *("base_shift", "max_shift", "base_image_seq_len", "max_image_seq_len", "time_shift_type"),
}
_OF_KARRAS = {"beta_start", "beta_end", "beta_schedule", "trained_betas", "rescale_betas_zero_snr"}

log = logging.getLogger(__name__)


class BasePipeline(NamedTuple):
    """The configs of the pipeline that a model came from."""

    model_index: dict[str, Any]
    scheduler: dict[str, Any]

    def flags(self, stock: StockSampler) -> dict[str, Any]:
        """Return the pipeline constructor's arguments that are not components."""
        takes = inspect.signature(stock.pipeline).parameters
        own = {name: value for name, value in self.model_index.items() if name in takes and not isinstance(value, list)}
        return own | stock.flags

    def save_scheduler(self, folder: Path, scheduler: Any) -> None:
        """Write the scheduler's config. Settings that affect sampling are the run's, and the rest are the base's."""
        config = json.loads(scheduler.to_json_string())
        if self.scheduler.get("_class_name") == config["_class_name"]:
            unset = set(scheduler.config.get("_use_default_values", ())) | self.scheduler.keys() - config.keys()
            respaced = config.get("use_karras_sigmas") or config.get("use_exponential_sigmas")
            idle = _IDLE - _OF_KARRAS if respaced else _IDLE
            for name in sorted(name for name in unset & self.scheduler.keys() if not name.startswith("_")):
                if name in idle or name not in config:
                    config[name] = self.scheduler[name]
                elif config[name] != self.scheduler[name]:
                    log.warning(
                        "The base's scheduler has %s=%r. The export has %r, with which this run samples.",
                        *(name, self.scheduler[name], config[name]),
                    )
        write_json(folder / SCHEDULER, config)


def base_pipeline(*sources: str | None) -> BasePipeline:
    """Read the configs of the first source that is in a pipeline, skipping any that no longer exist."""
    for source in filter(None, sources):
        pipeline = None
        with suppress(UserError):
            pipeline = pipeline_of(source)
        if pipeline is not None:
            return BasePipeline(read_json(pipeline, MODEL_INDEX), read_json(pipeline, SCHEDULER))
    return BasePipeline({}, {})


def part_folder(source: str, part: str) -> Path:
    """Return the folder that holds a component's config, in a pipeline or on its own."""
    root = root_of(source, [f"{part}/config.json", "config.json"])
    return root / part if (root / part / "config.json").is_file() else root


def is_ours(source: str) -> bool:
    """Whether these weights are a run, a starter or a run's copy of one, and so nothing that stock could find."""
    holder = Path(source).parent
    kept = holder.name == "starters" and RunDir(holder.parent).exists()
    return kept or source.startswith(STARTER) or record_of(source) is not None


def _save_vae(folder: Path, codec: FrozenCodec) -> None:
    vae: Any = Stock(codec.config, "vae").filled(open_weights(codec.source, "vae").tensors)
    vae.save_pretrained(folder / "vae")


def _copy(source: Path, target: Path) -> None:
    for file in filter(Path.is_file, source.rglob("*")):
        (copy := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def further_components(stock: StockSampler, codec: FrozenCodec, text: FrozenText) -> dict[str, tuple[str, list[str]]]:
    """Return the source and `model_index.json` entry of each component beyond the usual five."""
    found, takes = {}, inspect.signature(stock.pipeline).parameters
    sources = dict.fromkeys(text.kind.parts[1:], text.source) | dict.fromkeys(stock.components, codec.source)
    for name, source in sources.items():
        entry = base_pipeline(source).model_index.get(name)
        if entry and all(entry):
            found[name] = pipeline_of(source) or source, entry
        elif takes[name].default is not None:
            raise UserError(
                f"a {stock.pipeline.__name__} needs the {name}, which no model_index.json in '{source}' lists; "
                "restore the model's whole pipeline there"
            )
    return found


def _copy_text(folder: Path, text: FrozenText) -> None:
    """Copy the text encoder's files. Saving anew would load it, and write what transformers 4 cannot read."""
    if single := single_files(text.source):
        save_part(single, "text_encoder", folder)
        return
    for part in ("tokenizer", "text_encoder"):
        _copy(text.folder(part), folder / part)


def save_pipeline(
    folder: Path,
    entries: dict[str, list[str]],
    stock: StockSampler,
    base: BasePipeline,
    codec: FrozenCodec,
    text: FrozenText,
) -> None:
    """Write the rest of the pipeline. `entries` lists, for `model_index.json`, the components already written."""
    _save_vae(folder, codec)
    _copy_text(folder, text)
    for name, (source, entry) in further_components(stock, codec, text).items():
        if not (part := root_of(source, [f"{name}/*"]) / name).is_dir():
            raise UserError(f"{part} is missing; copy or download it again")
        _copy(part, folder / name)
        entries = entries | {name: entry}
    base.save_scheduler(folder, stock.scheduler)
    tokenizer = base_pipeline(text.source).model_index.get("tokenizer")
    index = {
        "_class_name": stock.pipeline.__name__,
        "_diffusers_version": diffusers.__version__,
        "scheduler": ["diffusers", type(stock.scheduler).__name__],
        "text_encoder": ["transformers", text.kind.network_class.__name__],
        "tokenizer": tokenizer or ["transformers", type(text.tokenizer).__name__],
        "vae": ["diffusers", codec.config["_class_name"]],
    }
    flags, takes = base.flags(stock), inspect.signature(stock.pipeline).parameters
    absent = {name: [None, None] for name, each in takes.items() if each.default is None and name not in flags}
    write_json(folder / MODEL_INDEX, absent | index | entries | flags)


def save_beside_adapter(
    folder: Path, stock: StockSampler, base: BasePipeline, codec: FrozenCodec, text: FrozenText
) -> None:
    """Write the scheduler beside a LoRA, with any encoder that diffusers could not load from its source."""
    base.save_scheduler(folder, stock.scheduler)
    if is_ours(codec.source):
        _save_vae(folder, codec)
    if is_ours(text.source):
        _copy_text(folder, text)
