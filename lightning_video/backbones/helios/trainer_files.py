"""The two-file checkpoints of Helios's own trainer."""

import json
import logging
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from lightning_video.backbones.helios.from_wan import modern_name
from lightning_video.backbones.history_attention import AMPLIFIER
from lightning_video.backbones.stored import Readers
from lightning_video.core.errors import UserError
from lightning_video.core.pickles import read_pickle

LORA_FILE, PARTIAL_FILE = "pytorch_lora_weights.safetensors", "transformer_partial.pth"

log = logging.getLogger(__name__)


class HeliosCheckpoint(NamedTuple):
    tensors: Readers  # an adapter, and whole tensors that replace the base's
    scale: float
    config: dict[str, Any]  # the config changes that those tensors imply


def _scale(path: Path, metadata: dict[str, str]) -> float:
    try:
        peft = {k.removeprefix("transformer."): v for k, v in json.loads(metadata["lora_adapter_metadata"]).items()}
        scale = float(peft["lora_alpha"] / peft["r"])
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path} does not state its alpha and rank; give the file that the trainer wrote") from error
    for name in ("rank_pattern", "alpha_pattern", "use_rslora", "use_dora"):
        if peft.get(name):
            raise UserError(f"{path} was trained with {name}, which is not supported; merge it into its base first")
    return scale


def read_helios_checkpoint(folder: Path) -> HeliosCheckpoint:
    for name in (LORA_FILE, PARTIAL_FILE):
        if not (folder / name).is_file():
            raise UserError(f"{folder} has no {name}; give a Helios checkpoint folder with both its files")
    try:
        file = safe_open(folder / LORA_FILE, "pt")
    except SafetensorError as error:
        raise UserError(f"{folder / LORA_FILE} is damaged ({error}); copy it again") from error
    tensors: dict[str, Any] = {}
    for name in file.keys():  # noqa: SIM118
        own = name.removeprefix("transformer.").removeprefix("transformer.")  # trained norms have it twice
        tensors[modern_name(own.replace(".base_layer.", "."))] = partial(file.get_tensor, name)
    config, rest = dict[str, Any](), read_pickle(folder / PARTIAL_FILE)
    for name, value in rest.items():
        if ".lora_" not in name and not name.startswith("gan_"):  # the adapters repeat those of the first file
            tensors[modern_name(name.replace(".base_layer.", "."))] = partial(torch.as_tensor, value)
        if name.endswith(AMPLIFIER):
            config |= {"is_amplify_history": True, "history_scale_mode": "scalar" if len(value) == 1 else "per_head"}
        if name.endswith("_loras.down.weight"):
            config |= {"restrict_self_attn": True, "restrict_lora": True, "restrict_lora_rank": len(value)}
    if any(name.startswith("gan_") for name in rest):
        log.warning("The GAN heads in %s are not loaded; new ones start at random.", folder / PARTIAL_FILE)
    return HeliosCheckpoint(tensors, _scale(folder / LORA_FILE, file.metadata() or {}), config)
