"""Weights where they are kept: a run directory, a starter, a diffusers folder or a Hub id.

They are read one tensor at a time, so that nothing has to hold a whole model.
"""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lightning_video.core.checkpoint_file import RECORD, whole
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.run_dir import STARTER, RunDir, locate
from lightning_video.models.lora import merged
from lightning_video.models.wan import WAN, Readers, helios_config, helios_tensors

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SOURCES = "a run directory, a diffusers folder, a Hub id or starter:<name>"


class Adapted(NamedTuple):
    """Weights as a base that has no adapter, and the adapters of one run after another, each with its scale."""

    base: str
    adapters: tuple[tuple[Readers, float], ...]


class Stored(NamedTuple):
    config: dict[str, Any]
    tensors: Readers
    unmerged: Readers | None = None  # base and adapters as they are stored, where `tensors` adds them up
    adapted: Adapted | None = None

    def fingerprint(self) -> str:
        """Tells these weights from others, from evenly spaced values of every tensor.

        It uses no computed value, whose last bit could differ on another machine.
        """
        digest, tensors = hashlib.sha256(), self.unmerged or self.tensors
        for name in sorted(tensors):
            flat = tensors[name]().flatten()
            digest.update(name.encode() + flat[:: max(len(flat) // 64, 1)].float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def with_adapter(self, source: str, adapter: Readers, scale: float) -> "Stored":
        """`source` names these weights."""
        below, (base, earlier) = self.unmerged or self.tensors, self.adapted or (source, ())
        unmerged = {**below, **{f"{len(below)}.{scale}.{name}": read for name, read in adapter.items()}}
        adapted = Adapted(base, (*earlier, (adapter, scale)))
        return Stored(self.config, merged(self.tensors, adapter, scale), unmerged, adapted)


def is_hub_id(source: str) -> bool:
    """`owner/name` is a Hub id unless `owner` is a folder here."""
    return bool(_HUB_ID.fullmatch(source)) and not Path(source).parent.exists()


def canonical(source: str) -> str:
    """`source` in a form that means the same from any working directory."""
    return source if source.startswith(STARTER) or is_hub_id(source) else str(absolute(source))


def root_of(source: str, files: Sequence[str] = ()) -> Path:
    """The local folder of `source`. From the Hub, only the files that match these patterns are fetched."""
    if is_hub_id(source):
        try:
            return Path(snapshot_download(source, allow_patterns=list(files)))
        except Exception as error:  # the Hub client's errors have no common base
            raise UserError(
                f"'{source}' is no folder here, and fetching it from the Hub failed ({type(error).__name__}); "
                f"give {_SOURCES}"
            ) from error
    root = locate(source)
    if not root.is_dir() and not (root.exists() and RunDir(root).chosen):
        raise UserError(f"'{source}' {'is not a folder' if root.exists() else 'does not exist'}; give {_SOURCES}")
    return root


def record_of(source: str) -> dict[str, Any] | None:
    """What the newest checkpoint says of itself, if `source` is a run."""
    if is_hub_id(source) or not (run := RunDir(root_of(source))).exists():
        return None
    return dict(run.checkpoint()[RECORD])


def _folder(source: str, part: str, files: str) -> Path:
    root = root_of(source, [f"{part}/{files}", f"{part}/config.json", "config.json", "transformer_2/config.json"])
    if part == "transformer" and (root / "transformer_2").is_dir():
        raise UserError(f"'{source}' has two transformers that share the noise levels; give a model with one")
    for folder in (root / part, root):
        if (folder / "config.json").is_file():
            return folder
    raise UserError(f"'{source}' has no {part}/config.json; give {_SOURCES}")


def read_config(source: str, part: str) -> dict[str, Any]:
    """The architecture of one component, such as `transformer` or `vae`. No weights are read or fetched."""
    if (record := record_of(source)) is not None:
        if record["part"] != part:
            raise UserError(f"'{source}' trained a {record['part']}, but a {part} is needed here; give another run")
        return dict(record["config"])
    config = _stored_config(source, part)
    if config.get("_class_name") == "WanModel":
        raise UserError(f"'{source}' is in Wan's original layout; give the same model's Diffusers version")
    return helios_config(config) if config.get("_class_name") == WAN else config


def _stored_config(source: str, part: str) -> dict[str, Any]:
    path = _folder(source, part, "config.json") / "config.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}); restore it") from error


def _from_folder(folder: Path) -> Readers:
    # Files with a further dot, like model.fp16.safetensors, are variants of the same tensors.
    files = [path for path in sorted(folder.glob("*.safetensors")) if "." not in path.stem]
    if not files:
        raise UserError(f"{folder} holds no .safetensors file; save the model there with save_pretrained")
    readers: dict[str, Callable[[], Tensor]] = {}
    for path in files:
        try:
            handle = safe_open(path, "pt")
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}); copy or download it again") from error
        readers |= {name: partial(handle.get_tensor, name) for name in handle.keys()}  # noqa: SIM118
    return readers


def _from_run(run: RunDir) -> Stored:
    """The run's product: its average where it keeps one, and any adapter merged into the base."""
    checkpoint = run.checkpoint()
    record, state = checkpoint[RECORD], checkpoint["state_dict"]
    keys = record.get("live_tensors", record["tensors"]) if run.live else record["tensors"]
    if run.live and any(key not in state or ".averages." in key for key in keys.values()):
        raise UserError(f"{run.path} has kept only the moving average of its weights; remove ema=false")
    trained: Readers = {name: partial(whole, state[key]) for name, key in keys.items()}
    if record["lora_scale"] is None:
        return Stored(record["config"], trained)
    source = run.read_config()["regime"][record["product"]]["weights"]
    with about(f"the base of the LoRA in {run.config_file}"):
        base = open_weights(run.pinned(source), record["part"])
    if base.fingerprint() != record["fingerprints"][record["product"]]:
        raise UserError(f"{source} has changed since {run.path} trained its LoRA on it; restore those weights")
    return base.with_adapter(run.needed(source), trained, record["lora_scale"])


def open_weights(source: str, part: str) -> Stored:
    config = read_config(source, part)
    if record_of(source) is not None:
        return _from_run(RunDir.open(source))
    tensors = _from_folder(_folder(source, part, "*.safetensors"))
    if _stored_config(source, part).get("_class_name") == WAN:
        return Stored(config, helios_tensors(tensors), tensors)
    return Stored(config, tensors)
