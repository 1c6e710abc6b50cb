"""Reading other programs' weight files: safetensors, plain or in fp8 with scales, and `torch.save` files."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_video.core.errors import UserError
from lightning_video.core.pickles import read_pickle
from lightning_video.weights import shards
from lightning_video.weights.spaced import Decoded, InFile

_READABLE = "give a bf16, fp16, fp8 or fp8_scaled file"
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_TYPE_NAMES = {dtype: name for name, dtype in (_FLOATS | _FP8).items()}
_SCALES = ("scale_weight", "weight_scale")
# Keys that are not weights. Input scales matter only to a matmul that is computed in fp8.
_NOTES = ("scaled_fp8", "comfy_quant", "scale_input", "input_scale")
_OF_LORA = (".lora_A.", ".lora_down.", ".lora.down.", ".lokr_", ".hada_")


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it
    read: Callable[[], Tensor]


def _in_file(read: InFile) -> Entry:
    view = read.file.handle.get_slice(read.name)
    return Entry(tuple(view.get_shape()), view.get_dtype(), read)


def _mapped(value: Tensor) -> Entry:
    """Wrap a memory-mapped tensor. Readers share the map, so each returns a copy that training may change."""
    copy = partial(torch.clone, memory_format=torch.contiguous_format)
    return Entry(tuple(value.shape), _TYPE_NAMES.get(value.dtype, str(value.dtype)), Decoded(value.detach, copy))


def _stored(path: Path) -> dict[str, Entry]:
    if path.suffix == ".gguf":
        raise UserError(f"{path} is a GGUF file, whose quantisation cannot be read; {_READABLE}")
    if path.suffix == ".pth":
        return {name: _mapped(value) for name, value in read_pickle(path).items() if isinstance(value, Tensor)}
    readers = shards.read_folder(path) if path.is_dir() else shards.read_file(path)
    return {name: _in_file(read) for name, read in readers.items()}


def _format(layer: str, entries: Mapping[str, Entry]) -> str | None:
    """Return the name that the file gives to a layer's quantisation format, if any."""
    if any(name.startswith(f"{layer}.weight.quant_state.bitsandbytes") for name in entries):
        return "bitsandbytes"
    with suppress(KeyError, ValueError, TypeError):
        if note := entries.get(f"{layer}.comfy_quant"):
            return str(json.loads(note.read().numpy().tobytes())["format"])
        if isinstance(read := entries[f"{layer}.weight"].read, InFile):
            return str(json.loads(read.file.handle.metadata()["_quantization_metadata"])["layers"][layer]["format"])
    return None


def _scaled(scale: Entry | None, dtype: torch.dtype, value: Tensor) -> Tensor:
    return (value if scale is None else value.float() * scale.read().float().reshape(())).to(dtype)


def read_entries(path: Path) -> dict[str, Entry]:
    """List the tensors of a file or a folder of shards. Those in fp8 are read as bf16, with scales applied."""
    entries = _stored(path)
    if any(mark in name for name in entries for mark in _OF_LORA):
        raise UserError(f"{path} is a LoRA, not a whole model; give the model that it adapts")
    endings = {name: name.rpartition(".")[2] for name in entries}
    if "scaled_fp8" in endings.values() and not set(_SCALES) & set(endings.values()):
        raise UserError(f"{path} is marked as scaled fp8, but holds no scales; download it again")
    found = {name: entry for name, entry in entries.items() if endings[name] not in _SCALES + _NOTES}
    for name, entry in found.items():
        layer, is_weight = name.removesuffix(".weight"), endings[name] in ("weight", "qweight")
        scale = next((entries[key] for end in _SCALES if (key := f"{layer}.{end}") in entries), None)
        in_blocks = scale is not None and any(side != 1 for side in scale.shape)
        if in_blocks or (is_weight and entry.dtype not in _FLOATS | _FP8):
            kind = _format(layer, entries) or entry.dtype
            how = " with several scales for a tensor" * in_blocks
            raise UserError(f"{path} is quantised as {kind}{how}, which cannot be read; {_READABLE}")
        if entry.dtype in _FP8 or scale is not None:
            dtype = "BF16" if entry.dtype in _FP8 else entry.dtype
            found[name] = Entry(entry.shape, dtype, Decoded(entry.read, partial(_scaled, scale, _FLOATS[dtype])))
    return found
