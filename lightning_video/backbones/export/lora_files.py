"""Writing a LoRA file for diffusers' `load_lora_weights`, or under the model's original names for ComfyUI."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from lightning_video.backbones.base import Backbone
from lightning_video.core.errors import UserError

FILE_NAMES = {"lora": "pytorch_lora_weights.safetensors", "comfyui": "lora_comfyui.safetensors"}


def file_name(format: str, expert: str) -> str:
    """Return the LoRA file's name for a format, with the expert's name in it if there is one."""
    return FILE_NAMES[format].replace(".", f"_{expert}.") if expert else FILE_NAMES[format]


def save_adapter(file: Path, tensors: Mapping[str, Tensor], format: str, backbone: Backbone) -> None:
    """Write a LoRA file. `tensors` must share one rank and include their scale, as some loaders ignore alpha."""
    parts = {name: name.rsplit(".", 2) for name in tensors}
    layers, metadata = sorted({layer for layer, _, _ in parts.values()}), {"format": "pt"}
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
    save_file({names[name]: value.contiguous() for name, value in tensors.items()}, file, metadata)


def load_in_stock(transformer: Any, file: Path, backbone: Backbone) -> None:
    """Load a LoRA as a stock pipeline's `load_lora_weights` does, without building the other components."""
    pipeline = backbone.lora_loader
    tensors, metadata = pipeline.lora_state_dict(str(file.parent), weight_name=file.name, return_lora_metadata=True)
    pipeline.load_lora_into_transformer(tensors, transformer, metadata=metadata, low_cpu_mem_usage=True)
