"""Training a Wan model with history: it is converted to Helios, whose new history convolutions must train too."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.helios.architecture import HELIOS
from lightning_video.backbones.helios.from_wan import HISTORY_PATCHES, helios_config
from lightning_video.backbones.pipelines import lacks_history
from lightning_video.backbones.stored import read_config
from lightning_video.backbones.wan.architecture import WAN
from lightning_video.core.checkpoint_file import RECORD
from lightning_video.core.errors import about
from lightning_video.core.run_dir import RunDir
from lightning_video.engine.role import Role
from lightning_video.weights.lora import ALL_LINEAR, belongs

Checkpoint = Mapping[str, Any]


def convert_wan_to_helios(
    roles: Mapping[str, Role], history: bool, resumed: Checkpoint | None = None
) -> dict[str, Role]:
    """Convert Wan roles to Helios if they get history, or if the main role or its checkpoint is Helios."""
    configs = {}
    for name, role in roles.items():
        with about(f"regime.{name}.weights"):
            configs[name] = role.model.config() if role.model else read_config(role.weights or "", "transformer")
    main = resumed[RECORD]["config"] if resumed else next(iter(configs.values()))
    as_helios = history or main.get("_class_name") == HELIOS or any(r.checkpoint_path for r in roles.values())
    converted = dict(roles)
    for name, config in configs.items():
        if (as_helios or roles[name].attention) and config.get("_class_name") == WAN:
            with about(f"regime.{name}.weights"):
                converted[name] = dataclasses.replace(roles[name], model=Stock(helios_config(config), "transformer"))
    return converted


def _with_history_layers(name: str, role: Role, resumed: Checkpoint | None) -> Role:
    """Add new history convolutions to the role's LoRA targets. A resumed run keeps the targets that it had."""
    if not (role.lora and role.weights and lacks_history(role.weights)):
        return role
    layers = [layer for layer in HISTORY_PATCHES if not belongs(layer, role.lora.full + role.lora.exclude)]
    if resumed is not None:
        saved = resumed["state_dict"]
        layers = [layer for layer in layers if any(key.endswith(f".{layer}.lora_A.{name}.weight") for key in saved)]
    targets = tuple(dict.fromkeys([*(role.lora.targets or [ALL_LINEAR]), *layers]))
    return dataclasses.replace(role, lora=dataclasses.replace(role.lora, targets=targets))


def roles_for_history(roles: Mapping[str, Role], history: bool, run_dir: Path | None) -> dict[str, Role]:
    """Return the roles converted and extended as history needs, matching any checkpoint in `run_dir`."""
    resumed = run.checkpoint(verify=False) if run_dir and (run := RunDir(run_dir)).checkpoints() else None
    roles = convert_wan_to_helios(roles, history, resumed)
    return {name: _with_history_layers(name, role, resumed) if history else role for name, role in roles.items()}
