"""Lazy tensor readers, and the evenly spaced values of a tensor that its fingerprint is made from."""

import json
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

VALUES = 64


class TensorFile:
    def __init__(self, path: Path) -> None:
        self.path, self.handle = path, safe_open(path, "pt")

    @cached_property
    def starts(self) -> dict[str, int]:
        with self.path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            return {name: file.tell() + header[name]["data_offsets"][0] for name in self.handle.keys()}  # noqa: SIM118


class InFile:
    """Reads one tensor of a safetensors file."""

    def __init__(self, file: TensorFile, name: str) -> None:
        self.file, self.name = file, name

    def __call__(self) -> Tensor:
        """Read through a fresh memory map. A shared map would keep every tensor resident beside its copy."""
        return torch.as_tensor(safe_open(self.file.path, "pt").get_tensor(self.name))


class Decoded:
    """Reads a tensor, and applies an elementwise `decode` to it."""

    def __init__(self, stored: Callable[[], Tensor], decode: Callable[[Tensor], Tensor]) -> None:
        self.stored, self.decode = stored, decode

    def __call__(self) -> Tensor:
        return self.decode(self.stored())


def spaced_values(read: Callable[[], Tensor]) -> Tensor:
    """Read about 64 evenly spaced values. Files are read by seeking, as mmap's read-ahead would fetch far more."""
    if isinstance(read, Decoded):
        return read.decode(spaced_values(read.stored))
    flat = read().flatten()
    step, size = max(len(flat) // VALUES, 1), flat.element_size()
    if not isinstance(read, InFile) or step == 1:
        return flat[::step]
    raw = bytearray()
    with read.file.path.open("rb", buffering=0) as file:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for index in range(0, len(flat), step):
            file.seek(read.file.starts[read.name] + index * size)
            raw += file.read(size)
    return torch.frombuffer(raw, dtype=flat.dtype)
