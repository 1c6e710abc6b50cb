"""The history convolutions that a Wan model lacks, which must train whatever a LoRA lists."""

import dataclasses
from pathlib import Path

from lightning_video.backbones.helios.from_wan import HISTORY_PATCHES
from lightning_video.backbones.pipelines import lacks_history
from lightning_video.core.run_dir import RunDir
from lightning_video.engine.role import Role
from lightning_video.weights.lora import ALL_LINEAR, belongs


def with_history_layers(name: str, role: Role, run_dir: Path | None) -> Role:
    """A LoRA also adapts the history convolutions if they are new. A resumed run keeps the layers that it has."""
    if not (role.lora and role.weights and lacks_history(role.weights)):
        return role
    layers = [layer for layer in HISTORY_PATCHES if not belongs(layer, role.lora.full + role.lora.exclude)]
    if run_dir is not None and (run := RunDir(run_dir)).checkpoints():
        saved = run.checkpoint()["state_dict"]
        layers = [layer for layer in layers if any(key.endswith(f".{layer}.lora_A.{name}.weight") for key in saved)]
    targets = tuple(dict.fromkeys([*(role.lora.targets or [ALL_LINEAR]), *layers]))
    return dataclasses.replace(role, lora=dataclasses.replace(role.lora, targets=targets))
