"""Writing a LoRA file for diffusers' `load_lora_weights`, or under the model's original names for ComfyUI."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from lightning_video.backbones.base import Backbone
from lightning_video.backbones.stored import Stored
from lightning_video.core.errors import UserError
from lightning_video.weights.patch import Patch

FILE_NAMES = {"lora": "pytorch_lora_weights.safetensors", "comfyui": "lora_comfyui.safetensors"}


def file_name(format: str, expert: str) -> str:
    """Return the LoRA file's name for a format, with the expert's name in it if there is one."""
    return FILE_NAMES[format].replace(".", f"_{expert}.") if expert else FILE_NAMES[format]


def base_loras(stored: Stored) -> list[dict[str, Any]]:
    """Name the LoRA files that a model was trained on top of, without their folders, since a card may be published."""
    files = (patch.file for patch in stored.patches if not patch.continued)
    return [{"name": Path(file.path).name, "strength": file.strength} for file in files]


def differences_of(patches: Sequence[Patch]) -> dict[str, Tensor]:
    """Return the plain additions that belong to a LoRA because the file that it continues had them, for ComfyUI."""
    found: dict[str, Tensor] = {}
    for each in (each for patch in patches if patch.continued for each in patch.differences.values()):
        found[each.key] = found.get(each.key, 0) + each.change()
    return found


def save_adapter(
    file: Path,
    tensors: Mapping[str, Tensor],
    format: str,
    backbone: Backbone,
    differences: Mapping[str, Tensor] | None = None,
    facts: Mapping[str, str] | None = None,
) -> None:
    """Write a LoRA file. `tensors` must share one rank and include their scale, as some loaders ignore alpha."""
    parts = {name: name.rsplit(".", 2) for name in tensors}
    layers, metadata = sorted({layer for layer, _, _ in parts.values()}), {"format": "pt", **(facts or {})}
    if differences and format != "comfyui":
        key = next(iter(differences))
        raise UserError(f"format={format} cannot carry {key} of lora.weights; use format=comfyui or diffusers")
    if format == "comfyui":
        if not any("blocks." in layer for layer in layers):
            raise UserError("format=comfyui needs a LoRA on the blocks, and this one has none; use format=lora")
        names = {
            name: f"diffusion_model.{backbone.comfyui_name(layer)}.{side}.weight"
            for name, (layer, side, _) in parts.items()
        }
    else:
        names, rank = {name: f"transformer.{name}" for name in tensors}, len(tensors[f"{layers[0]}.lora_A.weight"])
        peft = {"r": rank, "lora_alpha": rank, "target_modules": layers}
        metadata["lora_adapter_metadata"] = json.dumps({f"transformer.{key}": value for key, value in peft.items()})
    file.parent.mkdir(exist_ok=True)
    named = {names[name]: value for name, value in tensors.items()} | dict(differences or {})
    save_file({name: value.contiguous() for name, value in named.items()}, file, metadata)


def load_in_stock(transformer: Any, file: Path, backbone: Backbone) -> None:
    """Load a LoRA as a stock pipeline's `load_lora_weights` does, without building the other components."""
    pipeline = backbone.lora_loader
    tensors, metadata = pipeline.lora_state_dict(str(file.parent), weight_name=file.name, return_lora_metadata=True)
    pipeline.load_lora_into_transformer(tensors, transformer, metadata=metadata, low_cpu_mem_usage=True)
