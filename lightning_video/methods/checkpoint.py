"""Saving and loading a regime's checkpoint: the weights that train, and the record that describes them."""

from typing import TYPE_CHECKING, Any

from lightning_video.core.batches import ClipFormat
from lightning_video.core.checkpoint_file import CHECKPOINT_FORMAT, RECORD, check_format
from lightning_video.core.errors import UserError
from lightning_video.engine.description import describe
from lightning_video.methods.history_layers import convert_wan_to_helios
from lightning_video.methods.opening import known_format

if TYPE_CHECKING:
    from lightning_video.methods.base import Regime

_NETWORKS = "networks."


def _settings(regime: "Regime") -> dict[str, Any]:
    """Return the settings that replace config.yaml for a checkpoint outside a run directory."""
    data = describe(regime.data) if hasattr(regime.data, "arguments") else {}
    return {"seed": regime.seed, "trainer": {"precision": regime.precision}, "regime": describe(regime), "data": data}


def save(regime: "Regime", checkpoint: dict[str, Any]) -> None:
    others = {key: value for key, value in checkpoint["state_dict"].items() if not key.startswith(_NETWORKS)}
    checkpoint["state_dict"] = others | {_NETWORKS + key: value for key, value in regime.networks.saved().items()}
    role = regime.roles[regime.main_role]
    checkpoint[RECORD] = {
        "format": CHECKPOINT_FORMAT,
        "part": regime.part,
        "product": regime.main_role,
        "config": regime.networks.configs[regime.main_role],
        "tensors": {name: _NETWORKS + key for name, key in regime.networks.trained_keys(regime.main_role).items()},
        "live_tensors": {
            name: _NETWORKS + key for name, key in regime.networks.trained_keys(regime.main_role, live=True).items()
        },
        "lora_scale": role.lora and role.lora.scale,
        "fingerprints": regime.fingerprints(),
        "clip_format": list(known_format(regime)),
        "layout": regime.networks.hooks.layout(regime.trainer.world_size),
        "global_batch": regime.global_batch,
        "latest": regime.stepper.latest,
        "skips": regime.stepper.skips,
        "scores": regime.scores.state(),
        "run": _settings(regime),
    }
    for entry, live in (("tensors", False), ("live_tensors", True)):
        if kept := regime.networks.kept_keys(regime.main_role, live):
            checkpoint[RECORD].setdefault("heads", {})[entry] = {k: _NETWORKS + key for k, key in kept.items()}


def load(regime: "Regime", checkpoint: dict[str, Any]) -> None:
    record = checkpoint.get(RECORD, {})
    check_format(record.get("format"), CHECKPOINT_FORMAT, "the checkpoint")
    is_other_class = record["config"].get("_class_name") != regime.config_of(regime.main_role).get("_class_name")
    if is_other_class and not regime.trainer.optimizers:  # 0.1.0 ran Wan as Helios; a plain Trainer shows it only now
        regime.roles = convert_wan_to_helios(regime.roles, regime.uses_history, checkpoint)
        del regime.networks
        regime.configure_model()
    for name, fingerprint in regime.fingerprints().items():
        if record["fingerprints"].get(name) != fingerprint:
            raise UserError(f"the frozen weights of {name} are not those that this run trained with; restore them")
    state = checkpoint["state_dict"]
    regime.networks.load({k.removeprefix(_NETWORKS): state.pop(k) for k in list(state) if k.startswith(_NETWORKS)})
    regime.stepper.latest, regime.stepper.skips = dict(record["latest"]), dict(record["skips"])
    regime.scores.load(record["scores"])
    if regime.trainer.state.fn != "fit":
        regime.trained_format = ClipFormat(*record["clip_format"])
    if (seed := record.get("run", {}).get("seed", regime.seed)) != regime.seed:
        regime.seed = seed
        if regime.data is not None:  # a plain Trainer has ordered the data already, by the other seed
            regime.data.setup(regime.trainer.state.fn or "fit")
