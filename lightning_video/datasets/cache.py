"""The disk cache of encoded clips and captions. Each safetensors file is named by a hash of its inputs."""

import hashlib
import itertools
import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lightning_video.core.batches import CaptionEncoder, Encoder
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute, check_writable, clear_abandoned, publishing

FORMAT = 1
CHUNKS_AT_ONCE = 4
VALUES_AT_ONCE = 2**23  # the most pixel values that are encoded at once, unless one chunk has more
REMAKE_SECONDS = 60  # seconds spent remaking other lost captions while the text encoder is loaded for one
_DAMAGE = (OSError, SafetensorError, KeyError, TypeError, ValueError)
_HEADER = 504  # bytes kept free for a header that is written last
_TYPES = {torch.uint8: "U8", torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32", torch.float64: "F64"}
_TYPES |= {torch.bool: "BOOL", torch.int16: "I16", torch.int32: "I32", torch.int64: "I64"}

log = logging.getLogger(__name__)


class CacheError(UserError):
    """A failure of the cache itself, for which the clip must not be skipped."""


class LostError(CacheError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"data.cache: {path} is gone or damaged; leave the cache alone while a run uses it")
        self.path = path


class Clip(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def caption(self) -> str: ...
    @property
    def key(self) -> str:
        """Changes whenever the clip's pixels would."""

    def chunks(self, frames: int) -> Iterator[Tensor]:
        """Yield chunks `[3, frames, H, W]` in [-1, 1], or one shorter chunk. The remainder is dropped."""


class Entry(NamedTuple):
    """A cached tensor. Slices of it are read without reading the rest."""

    path: Path
    length: int  # chunks of a clip, or tokens of a caption before truncation
    shape: tuple[int, ...] = ()

    def read(self, index: Any = slice(None)) -> Tensor:
        try:
            with safe_open(self.path, "pt") as file:
                return torch.as_tensor(file.get_slice("value")[index])
        except _DAMAGE as error:
            raise LostError(self.path) from error


class Joined(NamedTuple):
    """A clip's consecutive chunks plus the overlapping one that reaches its end, read as one entry."""

    head: Entry
    tail: Entry

    @property
    def length(self) -> int:
        return self.head.length + 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length, *self.head.shape[1:])

    def read(self, index: Any = slice(None)) -> Tensor:
        rows = range(self.length)[index]
        if isinstance(rows, int):
            return self.head.read(rows) if rows < self.head.length else self.tail.read(0)
        return torch.stack([self.read(row) for row in rows])


def _stream(path: Path, parts: Iterable[Tensor], length: int | None) -> None:
    """Write the parts as one tensor, holding one at a time. The safetensors library would need all in memory."""
    rows = 0
    with path.open("wb") as file:
        file.seek(8 + _HEADER)
        for part in parts:
            rows += len(part)
            file.write(part.cpu().contiguous().view(torch.uint8).numpy().data)
        size = file.tell() - 8 - _HEADER
        value = {"dtype": _TYPES[part.dtype], "shape": [rows, *part.shape[1:]], "data_offsets": [0, size]}
        metadata = {"format": str(FORMAT), "length": str(rows if length is None else length)}
        file.seek(0)
        file.write(_HEADER.to_bytes(8, "little"))
        file.write(json.dumps({"__metadata__": metadata, "value": value}).encode().ljust(_HEADER))


def _opened(path: Path) -> Entry | None:
    try:
        with safe_open(path, "pt") as file:
            return Entry(path, int(file.metadata()["length"]), tuple(file.get_slice("value").get_shape()))
    except _DAMAGE:
        return None


class Cache:
    """Entries are written atomically, so that a kill or a concurrent run cannot corrupt them."""

    def __init__(self, root: str | None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning_video"
        self.root = absolute(root or default) / f"v{FORMAT}"
        self.made = {"latents": 0, "pixels": 0, "text": 0}  # entries that this process has written
        self._clips: dict[Path, Callable[[], Entry]] = {}  # how to make each entry again
        self._captions: dict[Path, tuple[str, CaptionEncoder]] = {}
        self._warned = False
        if not self.root.is_dir():  # a finished cache may be read-only
            with about("cache"):
                check_writable(self.root)

    def _path(self, kind: str, key: tuple[Any, ...]) -> Path:
        return self.root / kind / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.safetensors"

    def _entry(
        self, kind: str, key: tuple[Any, ...], make: Callable[[], tuple[Tensor | Iterable[Tensor], int | None]]
    ) -> Entry:
        """Open an entry, or write it from `make`: a tensor or its parts, and its length if that is not its rows."""
        if entry := _opened(path := self._path(kind, key)):
            return entry
        if os.access(path, os.F_OK):
            log.warning("%s is damaged, and is being made again.", path)
        for _ in range(2):  # the cache may be deleted under the first try
            value, length = make()
            try:
                with suppress(FileNotFoundError), publishing(path) as draft:
                    _stream(draft, [value] if isinstance(value, Tensor) else value, length)
            except OSError as error:
                raise CacheError(f"data.cache: cannot write to {self.root} ({error}); free space or move it") from error
            if entry := _opened(path):
                self.made[kind] = self.made.get(kind, 0) + 1
                return entry
        raise LostError(path)

    def clip(self, clip: Clip, frames: int, codec: Encoder | None, kind: str = "latents") -> Entry:
        """The entry of a clip, `[chunks, C, T, H, W]`: latents, or uint8 pixels if there is no codec."""

        def parts() -> Iterator[Tensor]:
            chunks, done = clip.chunks(frames), 0
            for first in chunks:
                more = max(min(CHUNKS_AT_ONCE, VALUES_AT_ONCE // first.numel()) - 1, 0)
                pixels = torch.stack([first, *itertools.islice(chunks, more)])
                if codec is None:
                    yield ((pixels + 1) * 127.5).round().byte()
                else:
                    yield codec.encode(pixels, Draws((clip.key,), range(done, done + len(pixels))))
                done += len(pixels)

        kind, key = (kind, (clip.key, frames, codec.fingerprint)) if codec else ("pixels", (clip.key, frames))
        entry = self._entry(kind, key, lambda: (parts(), None))
        self._clips[entry.path] = partial(self._remake_clip, clip, frames, codec, kind)
        return entry

    def _remake_clip(self, clip: Clip, frames: int, codec: Encoder | None, kind: str) -> Entry:
        with about(f"data.cache has lost {clip.name}, which cannot be encoded again"):
            return self.clip(clip, frames, codec, kind)

    def caption(self, caption: str, text: CaptionEncoder) -> Entry:
        """The entry of a caption, `[tokens, width]`. An fp32 entry also serves a bf16 encoder, but not the reverse."""
        key: tuple[Any, ...] = caption, text.length, text.fingerprint
        if text.is_rounded and not os.access(self._path("text", key), os.F_OK):
            key += ("bfloat16",)
        entry = self._entry("text", key, lambda: text.encode(caption))
        self._captions[entry.path] = caption, text
        return entry

    def _remake_captions(self, path: Path) -> None:
        (_, text), until = self._captions[path], time.monotonic() + REMAKE_SECONDS
        try:
            for each in [self._captions[path], *self._captions.values()]:
                self.caption(*each)
                if time.monotonic() > until:
                    break
        finally:
            text.unload()

    def remake(self, path: Path) -> None:
        """Rebuild a lost entry that this cache has handed out. Its values are the same as before."""
        if not self._warned:
            log.warning("Entries of the cache in %s are gone or damaged, and are encoded again.", self.root)
            self._warned = True
        try:
            if path in self._captions:
                self._remake_captions(path)
            elif path in self._clips:
                self._clips[path]()
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise CacheError("data.cache has lost entries, and their encoder does not fit beside the model") from error
        except OSError as error:
            raise CacheError(f"data.cache has lost entries that cannot be made again ({error}); mend that") from error

    def recall(self, kind: str, key: tuple[Any, ...]) -> tuple[Tensor, Any] | None:
        try:
            with safe_open(self._path(kind, key), "pt") as file:
                return file.get_tensor("value").clone(), json.loads(file.metadata()["details"])
        except _DAMAGE:
            return None

    def remember(self, kind: str, key: tuple[Any, ...], value: Tensor, details: Any = None) -> None:
        """Store a value that only saves time. A failed write is ignored, so that a read-only cache still works."""
        with suppress(OSError, SafetensorError), publishing(self._path(kind, key)) as draft:
            save_file({"value": value}, draft, {"format": str(FORMAT), "details": json.dumps(details)})

    def sweep(self) -> None:
        """Remove what killed processes have left half written."""
        for folder in self.root.glob("*"):
            clear_abandoned(folder)
