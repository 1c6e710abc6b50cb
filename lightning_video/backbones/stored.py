"""Opening weights from a run directory, a starter, a diffusers folder or a Hub id.

They are read one tensor at a time, so that nothing has to hold a whole model.
"""

import functools
import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from lightning_video.backbones import ldr_files, unet_files
from lightning_video.backbones.base import kind_of
from lightning_video.backbones.loras import frozen_patches
from lightning_video.backbones.published import published_config
from lightning_video.backbones.wan.single_file import single_files
from lightning_video.backbones.wan.single_source import parsed
from lightning_video.core.building import build, with_weights
from lightning_video.core.checkpoint_file import RECORD, whole
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.hub import SOURCES, HubId, UnreachableError, is_hub_id
from lightning_video.core.run_dir import STARTER, RunDir, locate
from lightning_video.weights import shards
from lightning_video.weights.lora import Lora, merged
from lightning_video.weights.patch import Patch
from lightning_video.weights.spaced import spaced_values

MODEL_INDEX = "model_index.json"
Readers = Mapping[str, Callable[[], Tensor]]  # a function that reads each tensor, by name

log = logging.getLogger(__name__)


class Adapted(NamedTuple):
    """A base model, and the adapters that successive runs trained on it, each with its scale."""

    base: str
    adapters: tuple[tuple[Readers, float], ...]


class Stored(NamedTuple):
    config: dict[str, Any]
    tensors: Readers
    unmerged: Readers | None = None  # base and adapters as they are stored, where `tensors` adds them up
    adapted: Adapted | None = None
    patches: tuple[Patch, ...] = ()  # what LoRA files have added, apart from the adapters in `adapted`

    def fingerprint(self) -> str:
        """Hash evenly spaced values of every tensor, to identify these weights.

        It uses no computed value, whose last bit could differ on another machine.
        """
        digest, tensors = hashlib.sha256(), self.unmerged or self.tensors
        for name in sorted(tensors):
            digest.update(name.encode() + spaced_values(tensors[name]).float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def renamed(self, tensors: Readers) -> "Stored":
        """Return the same weights under other names, with the same fingerprint."""
        return self._replace(tensors=tensors, unmerged=self.unmerged or self.tensors)

    def of_expert(self, name: str, config: Mapping[str, Any]) -> "Stored":
        """Extract one expert's weights and adapters as a model of its own."""

        def own(tensors: Readers) -> Readers:
            return {key.removeprefix(f"{name}."): read for key, read in tensors.items() if key.startswith(f"{name}.")}

        adapted = self.adapted and Adapted(self.adapted.base, tuple((own(a), by) for a, by in self.adapted.adapters))
        patches = tuple(patch.inside(f"{name}.") for patch in self.patches)
        return Stored(dict(config), own(self.tensors), None, adapted, patches)

    def with_adapter(self, source: str, adapter: Readers, scale: float) -> "Stored":
        """Return these weights, which were opened from `source`, with an adapter merged in."""
        below, (base, earlier) = self.unmerged or self.tensors, self.adapted or (source, ())
        unmerged = {**below, **{f"{len(below)}.{scale}.{name}": read for name, read in adapter.items()}}
        adapted = Adapted(base, (*earlier, (adapter, scale)))
        return Stored(self.config, merged(self.tensors, adapter, scale), unmerged, adapted, self.patches)

    def with_patch(self, source: str, patch: Patch) -> "Stored":
        """Return these weights with a LoRA file merged in. The factors of a continued one count as an adapter."""
        below = self.unmerged or self.tensors
        unmerged = {**below, **{f"{len(below)}.{name}": read for name, read in patch.stored().items()}}
        own = self
        if patch.continued and patch.factors:
            own, patch = self.with_adapter(source, patch.adapter(), 1.0), patch._replace(factors={})
        return own._replace(tensors=patch.merged(own.tensors), unmerged=unmerged, patches=(*self.patches, patch))


def canonical(source: str) -> str:
    """Return `source` in a form that means the same from any working directory."""
    return source if source.startswith(STARTER) or is_hub_id(source) else str(parsed(source) or absolute(source))


def root_of(source: str, files: Sequence[str] = ()) -> Path:
    """Return the local folder of `source`. From the Hub, fetch only the files that match the patterns `files`."""
    if is_hub_id(source):
        return HubId.of(source).fetch(files)
    if ldr_files.is_original(path := absolute(source)):
        return path
    if single := single_files(source):
        return single.root
    root = locate(source)
    if not root.is_dir() and not (root.exists() and (RunDir(root).chosen or root.suffix == ".bin")):
        raise UserError(f"'{source}' {'is not a folder' if root.exists() else 'does not exist'}; give {SOURCES}")
    return root


def record_of(source: str) -> dict[str, Any] | None:
    """Return the checkpoint's metadata record if `source` is a run, and otherwise None."""
    if is_hub_id(source) or not (run := RunDir(root_of(source))).exists():
        return None
    return run.record()


class DamagedSettingsError(UserError):
    """A model's settings file is unreadable. Ignoring it would silently train with other settings."""


def read_json(source: str, name: str) -> dict[str, Any]:
    """Read a JSON file of a diffusers folder. It is empty if absent, or if a published model is unreachable."""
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
    """Return `source` if it is a diffusers pipeline, or the pipeline that it is a subfolder of, or None."""
    if is_hub_id(source) and published_config(source, "vae") is not None:
        return str(HubId.of(source).whole)
    around = str(HubId.of(source).whole if is_hub_id(source) else root_of(source).parent)
    if read_json(source, MODEL_INDEX):
        return source
    return around if read_json(source, "config.json") and read_json(around, MODEL_INDEX) else None


def _folder(source: str, part: str, files: Sequence[str] = ()) -> Path:
    if single := single_files(source):
        return single.folder(part)
    root = root_of(source, [*files, f"{part}/config.json", "config.json"])
    for folder in (root / part, root):
        if (folder / "config.json").is_file():
            return folder
    raise UserError(f"'{source}' has no {part}/config.json; give {SOURCES}")


def files_of(source: str, part: str) -> list[str]:
    """List patterns for `root_of` that match a component's config and weights, and no stale shard."""
    names = shards.wanted(_folder(source, part, [f"{part}/{shards.INDEX}"]))
    return [f"{part}/{name}" for name in ("config.json", shards.INDEX, *names)]


def _bare_file(source: str, part: str) -> Path | None:
    return unet_files.bare_file(root_of(source)) if part == unet_files.PART and not is_hub_id(source) else None


def read_config(source: str, part: str) -> dict[str, Any]:
    """Read the config of one component, such as `transformer` or `vae`, without reading or fetching weights."""
    if (record := record_of(source)) is not None:
        if record["part"] != part:
            raise UserError(f"'{source}' trained a {record['part']}, but a {part} is needed here; give another run")
        return dict(record["config"])
    if ldr_files.is_original(path := absolute(source)):
        return ldr_files.read_original(path)[0]
    if _bare_file(source, part):
        return dict(unet_files.BARE_CONFIG)
    config = stored_config(source, part)
    if config.get("_class_name") == "WanModel":
        raise UserError(
            f"'{source}' is in Wan's original layout; give the local folder that holds its config.json and shards, "
            "or the same model's Diffusers version"
        )
    if part != "transformer":
        return config
    index = read_json(pipeline_of(source) or source, MODEL_INDEX)
    folders = {name for name in ("transformer", "transformer_2") if read_json(source, f"{name}/config.json")}
    return kind_of(config).in_pipeline(index, folders)


@functools.cache
def _warn_of_assumed_size(source: str) -> None:
    log.warning(
        "%s cannot be fetched. The settings are checked against its published size, but it cannot load.", source
    )


def stored_config(source: str, part: str) -> dict[str, Any]:
    try:
        path = _folder(source, part) / "config.json"
    except UnreachableError:
        if (known := published_config(source, part)) is None:
            raise
        _warn_of_assumed_size(source)
        return known
    try:
        config = dict(json.loads(path.read_bytes()))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); restore it") from error
    return unet_files.adopted_config(config)


def _from_folder(source: str, part: str) -> Readers:
    if single := single_files(source):
        return {name: entry.read for name, entry in single.part(part).entries.items()}
    if readers := shards.read_folder(_folder(source, part, files_of(source, part))):
        return readers
    folder = _folder(source, part, [f"{part}/{unet_files.STATE_DICT}"])
    if not (folder / unet_files.STATE_DICT).is_file():
        raise UserError(f"{folder} holds no .safetensors file; save the model there with save_pretrained")
    return unet_files.read_state_dict(folder / unet_files.STATE_DICT)


def _from_run(run: RunDir) -> Stored:
    """Open a run's main network, with its EMA weights if it has any, and any adapter merged into the base."""
    checkpoint = run.checkpoint()
    record, state = checkpoint[RECORD], checkpoint["state_dict"]
    keys = record.get("live_tensors", record["tensors"]) if run.live else record["tensors"]
    if run.live and any(key not in state or ".averages." in key for key in keys.values()):
        raise UserError(f"{run.path} has kept only the moving average of its weights; remove ema=false")
    trained: Readers = {name: partial(whole, state[key]) for name, key in keys.items()}
    if record["lora_scale"] is None:
        return Stored(record["config"], trained)
    role = run.read_config()["regime"][record["product"]]
    source = role["weights"]
    refusal: UserError | None = None
    for meaning in run.meanings(source):
        try:
            with about(f"the base of the LoRA in {run.config_file}"):
                base = recorded_start(run, meaning, role, record)
        except UserError as error:
            refusal = refusal or error
            continue
        if base.fingerprint() == record["fingerprints"][record["product"]]:
            named = run.needed(source) if meaning == run.pinned(source) else meaning
            return base.with_adapter(named, trained, record["lora_scale"])._replace(config=record["config"])
    changed = " or ".join([source, *(each["path"] for each in role.get("base_loras") or ())])
    raise refusal or UserError(f"{changed} has changed since {run.path} trained its LoRA on it; restore those weights")


def recorded_start(run: RunDir, source: str, role: Mapping[str, Any], record: Mapping[str, Any]) -> Stored:
    """Open `source` as the starting weights of a role in a run's config."""
    base_loras = build(role.get("base_loras") or [], "base_loras", trust=False)
    continued = with_weights(role.get("lora") or {}, run.pinned).get("weights")
    patches = frozen_patches(base_loras, Lora(weights=continued), record["config"])
    return open_start(source, record["part"], role.get("checkpoint_path"), record["config"], patches)


def read_weights(source: str, part: str, config: dict[str, Any]) -> Stored:
    if record_of(source) is not None:
        return _from_run(RunDir.open(source))
    if ldr_files.is_original(path := absolute(source)):
        return Stored(*ldr_files.read_original(path))
    if file := _bare_file(source, part):
        return Stored(config, unet_files.read_state_dict(file))
    kind = kind_of(config)
    folders = {f"{name}.": expert.folder for name, expert in kind.experts.items()} or {"": part}
    tensors = {
        prefix + k: read for prefix, folder in folders.items() for k, read in _from_folder(source, folder).items()
    }
    return kind.adopt(Stored(config, unet_files.adopted_tensors(config, tensors)))


def open_weights(source: str, part: str) -> Stored:
    return read_weights(source, part, read_config(source, part))


def open_start(
    source: str,
    part: str,
    checkpoint_path: str | None,
    config: Mapping[str, Any] | None = None,
    patches: Sequence[Patch] = (),
) -> Stored:
    """Open a role's starting weights as the class of `config`, with any trainer's checkpoint and LoRA files merged."""
    base = open_weights(source, part)
    if config is not None and config.get("_class_name") != base.config.get("_class_name"):
        base = kind_of(config).adopt(base)
    if checkpoint_path is not None:
        base = _with_checkpoint(base, source, checkpoint_path)
    for patch in patches:
        base = base.with_patch(source, patch)
    return base


def _with_checkpoint(base: Stored, source: str, checkpoint_path: str) -> Stored:
    tensors, scale, changes = kind_of(base.config).trainer_checkpoint(checkpoint_path)
    for name in (name.replace(".lora_A.", ".") for name in tensors if ".lora_A." in name):
        if name not in base.tensors:
            raise UserError(
                f"{checkpoint_path} adapts {name}, which {source} lacks; give the weights that it was trained on"
            )
    return base.with_adapter(source, tensors, scale)._replace(config=base.config | changes)
