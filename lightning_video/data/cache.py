"""Encoded clips and captions on disk, each a safetensors file named after everything that it depends on."""

import hashlib
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lightning_video.core.batches import CaptionEncoder, ChunkEncoder
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute, check_writable, publishing

FORMAT = 1
CHUNKS_AT_ONCE = 4

log = logging.getLogger(__name__)


class CacheError(UserError):
    """No fault of the clip that was being stored."""


class Clip(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def caption(self) -> str: ...
    @property
    def key(self) -> str:
        """Changes whenever the clip's pixels would."""

    def chunks(self, frames: int) -> Iterator[Tensor]:
        """One or more runs of `frames` frames, `[3, frames, H, W]` in [-1, 1]. The remainder is dropped."""


class Entry(NamedTuple):
    """A cached tensor. Slices of it are read without reading the rest."""

    path: Path
    length: int  # chunks of a clip, or tokens of a caption before truncation

    def read(self, index: Any = slice(None)) -> Tensor:
        with safe_open(self.path, "pt") as file:
            return torch.as_tensor(file.get_slice("value")[index])


class Cache:
    def __init__(self, root: str | None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning_video"
        self.root = absolute(root or default) / f"v{FORMAT}"
        if not self.root.is_dir():  # a finished cache may be read-only
            with about("cache"):
                check_writable(self.root)

    def _entry(self, kind: str, key: tuple[Any, ...], make: Callable[[], tuple[Tensor, int]]) -> Entry:
        path = self.root / kind / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.safetensors"
        if path.exists():
            try:
                with safe_open(path, "pt") as file:
                    return Entry(path, int(file.metadata()["length"]))
            except SafetensorError:
                log.warning("%s is damaged, and is being made again.", path)
        value, length = make()
        try:
            with publishing(path) as draft:
                save_file({"value": value.cpu().contiguous()}, draft, {"format": str(FORMAT), "length": str(length)})
        except (OSError, SafetensorError) as error:
            raise CacheError(f"data.cache: cannot write to {self.root} ({error}); free space or move it") from error
        return Entry(path, length)

    def clip(self, clip: Clip, frames: int, codec: ChunkEncoder | None) -> Entry:
        """`[chunks, C, T, H, W]`: latents, or without a codec uint8 pixels."""

        def make() -> tuple[Tensor, int]:
            chunks = clip.chunks(frames)
            done: list[Tensor] = []
            while batch := list(itertools.islice(chunks, CHUNKS_AT_ONCE)):
                pixels, first = torch.stack(batch), CHUNKS_AT_ONCE * len(done)
                if codec is None:
                    done.append(((pixels + 1) * 127.5).round().byte())
                else:
                    done.append(codec.encode(pixels, Draws((clip.key,), range(first, first + len(batch)))).cpu())
            return (value := torch.cat(done)), len(value)

        if codec is None:
            return self._entry("pixels", (clip.key, frames), make)
        return self._entry("latents", (clip.key, frames, codec.fingerprint), make)

    def caption(self, caption: str, text: CaptionEncoder) -> Entry:
        """`[tokens kept, width]`."""
        return self._entry("text", (caption, text.length, text.fingerprint), lambda: text.encode(caption))
