"""Single files and Wan's original folders, written in diffusers' layout."""

import math
import os
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from lightning_video.backbones.wan.single_file import SingleFiles, single_files
from lightning_video.core.errors import UserError
from lightning_video.core.files import absolute, is_taken, publishing, write_json

SHARD_VALUES = 10**9  # the most elements in a shard, and so about the most in memory at a time
_BESIDE = {"text_encoder": "tokenizer", "image_encoder": "image_processor"}


def save_part(files: SingleFiles, name: str, folder: Path) -> None:
    """Write one network as safetensors shards, with its tokenizer or image processor."""
    (config, entries), shards, filled = files.part(name), list[list[str]](), math.inf
    for key, entry in entries.items():
        if filled + math.prod(entry.shape) > SHARD_VALUES:
            shards, filled = [*shards, []], 0
        shards[-1].append(key)
        filled += math.prod(entry.shape)
    write_json(folder / name / "config.json", config)
    stem = "model" if name in _BESIDE else "diffusion_pytorch_model"
    dtype = getattr(torch, config.get("dtype", ""), None)
    homes, size = dict[str, str](), 0
    for number, keys in enumerate(shards, 1):
        file = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors"
        tensors = {key: entries[key].read().to(dtype) for key in keys}
        save_file(tensors, folder / name / file, {"format": "pt"})
        homes, size = homes | dict.fromkeys(keys, file), size + sum(value.nbytes for value in tensors.values())
        del tensors
    index = {"metadata": {"total_size": size}, "weight_map": homes}
    write_json(folder / name / f"{stem}.safetensors.index.json", index)
    if name in _BESIDE:
        beside = files.folder("tokenizer") if name == "text_encoder" else files.root / _BESIDE[name]
        shutil.copytree(beside, folder / _BESIDE[name], copy_function=shutil.copyfile)


def convert(source: str | os.PathLike[str], folder: str | os.PathLike[str]) -> Path:
    """Write each network of a single file, or of a folder in Wan's original layout, as a diffusers subfolder.

    Args:
        source: As for `weights`, with the model's name where that is needed.
        folder: A new folder, which gets `transformer`, `vae`, `text_encoder` and so on, for `from_pretrained`.
    """
    if (files := single_files(os.fspath(source))) is None:
        raise UserError(f"'{source}' is no single file, and no folder in Wan's original layout; give one of those")
    if is_taken(target := absolute(folder)):
        raise UserError(f"{target} is not empty; give a new folder")
    with publishing(target) as draft:
        for name in sorted(files.parts.keys() | files.files.keys()):
            save_part(files, name, draft)
    return target
