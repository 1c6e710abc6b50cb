"""Opening a run: from its config to a regime, and from its checkpoint to that regime's main network."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lightning_video.backbones.architecture import build_on_meta
from lightning_video.backbones.as_trained import as_trained
from lightning_video.backbones.stored import open_weights, record_of
from lightning_video.core.batches import ClipFormat
from lightning_video.core.building import TARGET, build, check_trusted, with_weights
from lightning_video.core.checkpoint_file import RECORD
from lightning_video.core.devices import HOST, device_named, free_bytes
from lightning_video.core.errors import UserError, about
from lightning_video.core.request import Request
from lightning_video.core.run_dir import RunDir
from lightning_video.engine.networks import Networks
from lightning_video.engine.role import Role
from lightning_video.engine.strategy_hooks import StrategyHooks
from lightning_video.methods.history_layers import roles_for_history

if TYPE_CHECKING:
    from lightning_video.methods.base import Regime

_TRAINING_ONLY = {"regularizers", "reward"}  # left out of a loaded run, which then needs none of their code


def regime_from_run(
    run: str | Path, trust: bool, ema: bool | None, kind: type["Regime"] | None = None, /, **changes: Any
) -> tuple["Regime", RunDir]:
    """Build a run's regime, without weights, and return it with the run directory.

    Args:
        kind: The class to build, if the run names it or one of its bases. The caller has it, so it needs no trust.
        changes: Arguments in place of the run's own.
    """
    from lightning_video.methods.base import Regime

    with about("run"):
        folder = RunDir.open(run)
    description = with_weights(as_trained(folder, only=["codec"]), folder.pinned)
    description |= dict.fromkeys(description.keys() & _TRAINING_ONLY)
    if isinstance(text := description.get("text"), dict) and text.get("device") not in (None, "cpu"):
        text["device"] = None  # it named a GPU of the machine that trained
    if not trust:  # scoring takes these two from the run
        saved = folder.read_config()
        check_trusted(saved.get("seed"), "seed")
        check_trusted(saved.get("trainer", {}).get("precision"), "trainer.precision")
    if kind and str(description.get(TARGET)).rpartition(".")[2] in {base.__name__ for base in kind.__mro__}:
        del description[TARGET]
    regime = build(description | changes, "regime", trust=trust, kind=kind)
    if not isinstance(regime, Regime):
        raise UserError(f"{folder.config_file} describes no regime; restore it")
    if kind and not isinstance(regime, kind):
        raise UserError(f"{run} holds a {type(regime).__name__}, not a {kind.__name__}; open it with lv.load")
    if ema and regime.roles[role := regime.main_role].ema is None:
        raise UserError(f"ema=true, but this run kept no average; remove it, or train with regime.{role}.ema")
    folder.live, regime.loaded, regime.restored = ema is False, True, folder
    return regime, folder


def open_run(
    regime: "Regime", run: RunDir | None, device: str | torch.device | None = None, requests: Iterable[Request] = ()
) -> "Regime":
    """Restore onto a device, by default the best one, once the text of `requests` has been encoded there."""
    with about("device"):
        regime.on_best_device() if device is None else regime.to(device_named(device))
    regime.result.encode_requests(requests)
    if run is None:  # a base model or an export
        regime.configure_model()
        return regime.eval().to(regime.device)
    return regime.restore(run).to(regime.device)


def load_metadata(regime: "Regime", run: RunDir) -> None:
    """Load a run's format, precision, seed and scores, but no weights."""
    record, config = run.checkpoint()[RECORD], run.read_config()
    regime.restored, regime.run_dir = run, run.path
    regime.clip_format = regime.trained_format = ClipFormat(*record["clip_format"])
    regime.precision = (config.get("trainer") or {}).get("precision", "32-true")
    regime.seed = config.get("seed", 0)
    regime.scores.load(record["scores"])


def _has_room(role: Role, regime: "Regime") -> bool:
    """Whether the role's weights in bf16 leave half of the device's free memory for sampling and decoding."""
    weights = sum(each.numel() for each in build_on_meta(role.architecture(regime.part)).parameters())
    return weights * torch.bfloat16.itemsize < free_bytes(regime.device) / 2


def result_networks(regime: "Regime", run: RunDir) -> Networks:
    """Load the run's main network, frozen."""
    name, role = regime.main_role, regime.roles[regime.main_role]
    if (apart := regime.result.keeps_lora_apart) or role.frozen_dtype != "float32":
        role = dataclasses.replace(role, weights=run.pinned(as_trained(run, only=[name])[name]["weights"]))
        if regime.part == "transformer":
            role = roles_for_history({name: role}, regime.uses_history, run.path)[name]
    role = role.for_inference(run.source, apart, role.is_quantised and _has_room(role, regime))
    with HOST:
        networks = Networks({name: role}, regime.part, StrategyHooks(), regime.seed, {}, regime.device)
    if role.lora is not None:
        adapted = open_weights(run.source, regime.part).adapted
        assert adapted is not None
        networks.set_weights(name, adapted.adapters[-1][0])
    return networks


def add_frozen_roles(regime: "Regime") -> None:
    """Load the frozen roles that validation compares with, since a loaded run has only its main network."""
    roles = {name: role for name, role in regime.roles.items() if not role.optim and name not in regime.networks.roles}
    if roles:
        heads = {name: head for name, head in regime.heads().items() if name in roles}
        regime.networks.add_frozen(Networks(roles, regime.part, StrategyHooks(), regime.seed, heads))


def known_format(regime: "Regime") -> ClipFormat:
    """Return the regime's size and rate, or if it has seen no data those of the run that it starts from."""
    if hasattr(regime, "clip_format"):
        return regime.clip_format
    weights = regime.roles[regime.main_role].weights
    if weights is None or (record := record_of(weights)) is None:
        raise UserError("this regime does not know its size yet; fit or validate it on clips first, or load a run")
    return ClipFormat(*record["clip_format"])
