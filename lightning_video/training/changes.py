"""What may change when a run is resumed, and what is refused."""

import inspect
import itertools
import math
import pkgutil
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning_video import config
from lightning_video.config import TARGET, Change
from lightning_video.core.building import PUBLIC
from lightning_video.core.errors import UserError
from lightning_video.core.option import joined
from lightning_video.core.run_dir import RunDir
from lightning_video.datasets.run_split import USUAL_SHARE
from lightning_video.methods.perceiver.role import LayerwiseOptim
from lightning_video.methods.removal.annotations import SUFFIX
from lightning_video.regimes import Regime
from lightning_video.training.pinned_weights import narrows

ANNOTATIONS = "train_jsons"
MOST_NAMED = 3
_RATE = r"regime\.\w+\.optim\.(lr|warmup|decay|schedule|scale_by_batch|min_lr|milestones|milestone_factor)(\..+)?"
# The global batch, which the last two make up, is checked by itself.
_RUNNING = r"regime\.(text\.(dtype|device)|codec\.tile|\w+\.(lean|recompute(\..+)?))"
_FREE = re.compile(rf"{_RATE}|{_RUNNING}|data\.(workers|cache|validation_batch_size|batch_size)|regime\.accumulate")
_DATA_PATH = re.compile(r"data(\..+)?[._]path|regime\.ode\.pairs_path")


def refusal(run: RunDir, cause: str, fix: str) -> UserError:
    return UserError(f"resume: {cause}. {fix}, or start a new run with weights={run.path}")


def annotations(run: RunDir, data: dict[str, Any]) -> dict[Path, Path]:
    """Map the path of each copy in the run to the annotation file that the data config names."""
    values = [value for key, value in data.items() if key == "path" or key.endswith("_path")]
    names = [name for value in values for name in (value if isinstance(value, list) else [value])]
    copies: dict[Path, Path] = {}
    for file in dict.fromkeys(Path(name) for name in names if str(name).lower().endswith(SUFFIX)):
        places = (run.path / ANNOTATIONS / (f"{n}_" * (n > 1) + file.name) for n in itertools.count(1))
        copies[next(place for place in places if place not in copies)] = file
    return copies


def edited(run: RunDir, data: dict[str, Any]) -> dict[Path, Path]:
    """Return the entries of `annotations` whose file differs from the run's copy."""
    pairs = ((copy, file) for copy, file in annotations(run, data).items() if copy.exists() and file.exists())
    return {copy: file for copy, file in pairs if copy.read_bytes() != file.read_bytes()}


def with_data_paths(old: Any, new: Any, key: str = "") -> Any:
    """Return the config `old`, with its data paths taken from `new`."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {name: with_data_paths(own, new.get(name, own), joined(key, name)) for name, own in old.items()}
    return new if _DATA_PATH.fullmatch(key) else old


def _names_the_same(change: Change) -> bool:
    key, old, new = change
    are_sources = key.endswith(".weights") and isinstance(old, str) and isinstance(new, str)
    return are_sources and (narrows(old, new) or narrows(new, old))


def changed(run: RunDir, saved: dict[str, Any], description: dict[str, Any]) -> list[Change]:
    """List the changes to the settings that affect the result of training."""
    old, new = (config.with_weights(each, run.pinned) for each in (saved, description))
    for each in (old, new):
        each["trainer"] = {"precision": (each.get("trainer") or {}).get("precision", "32-true")}
    keys = [key for key in ("seed", "trainer", "regime", "data") if key in old]
    return [each for key in keys for each in config.changes(old[key], new[key], key) if not _names_the_same(each)]


def _is_allowed(change: Change, fps: float | None) -> bool:
    moved = _DATA_PATH.fullmatch(change.key) and change.old is not None and change.new is not None
    keeps_rate = change.key == "data.fps" and change.new in (None, fps)
    keeps_split = change.key == "data.validation" and (change.old, change.new) == (USUAL_SHARE, None)
    return bool(moved or keeps_rate or keeps_split or _FREE.fullmatch(change.key))


def check_changes(run: RunDir, saved: dict[str, Any], description: dict[str, Any], fps: float | None) -> None:
    """Refuse changes that a resume does not allow. `fps` is the rate that the run has trained at, if any."""
    if refused := [str(change) for change in changed(run, saved, description) if not _is_allowed(change, fps)]:
        more = [f"and {len(refused) - MOST_NAMED} more"] * (len(refused) > MOST_NAMED)
        raise refusal(run, "; ".join(refused[:MOST_NAMED] + more), "Put that back")


def _check_groups(run: RunDir, key: str, optim: LayerwiseOptim, old: dict[str, Any]) -> None:
    """Refuse a change of min_lr / lr, which would regroup the parameters that optimizer state is saved by."""
    then, now = old.get("min_lr", 0) / old.get("lr", optim.lr), optim.min_lr / optim.lr
    lowest = min(optim.bias_lr_factor, optim.gate_lr_factor, 1) * min(optim.adamw_lr_factor, 1)
    if not math.isclose(then, now) and max(then, now) > lowest * (optim.layer_decay == 1):
        cause = "min_lr / lr is the floor of each layer's share of the rate, and cannot change"
        raise refusal(run, cause, f"Set {key}.min_lr={then * optim.lr:.12g}")


def check_rates(run: RunDir, saved: dict[str, Any], regime: Regime, step: int, steps: int) -> None:
    """Refuse to resume into a learning rate of zero, unless the run was planned to end there and still learns."""
    for name, role in regime.roles.items():
        if (optim := role.optim) is None:
            continue
        key, section = f"regime.{name}.optim", saved["regime"].get(name)
        old = (section.get("optim") if isinstance(section, dict) else None) or {}
        if isinstance(optim, LayerwiseOptim) and step:
            _check_groups(run, key, optim, old)
        first, last = regime.updates(name, step), regime.updates(name, steps) - 1
        if last < max(first, optim.warmup) or optim.rate(last) > 0:
            continue
        is_as_planned = steps == saved.get("steps") and not any(config.changes(old, config.describe(optim), key))
        if not is_as_planned or optim.rate(max(first, optim.warmup)) == 0:
            own, end = ("schedule.steps", optim.schedule.steps) if optim.schedule else ("decay.end", optim.decay.end)  # type: ignore[union-attr]
            cause = f"the learning rate of {name} is zero from its update {end} on, and steps={steps} goes past that"
            raise refusal(run, cause, f"Add {key}.{own}={last + 1}")


def is_not_default(node: Mapping[str, Any], key: str) -> bool:
    """Whether the description `node` has anything but its class's default for the last name in `key`."""
    name = key.rpartition(".")[2]
    if node[TARGET].rpartition(".")[0] not in PUBLIC:
        return True
    parameter = inspect.signature(pkgutil.resolve_name(node[TARGET])).parameters.get(name)
    return parameter is None or config.describe(parameter.default, name) != node[name]


def carried(old: Any, new: Any, key: str, is_meant: Callable[[Mapping[str, Any], str], bool]) -> Any:
    """Return `new` without the settings that `old` lacks, unless they may change or `is_meant` keeps them."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)) or old.get(TARGET) != new.get(TARGET):
        return new
    keys = {name: joined(key, name) for name in new}
    return {
        name: carried(old.get(name), new[name], own, is_meant)
        for name, own in keys.items()
        if name in old or TARGET not in new or _FREE.fullmatch(own) or is_meant(new, own)
    }
