"""The checkpoint format. It holds only tensors and plain values, so nothing in it is executed when it is read.

A checkpoint is one `torch.save` file or, from a strategy that shards, a folder: `main.pt` has the same layout,
with a marker in place of each sharded tensor, and `shard_<rank>.pt` has that rank's piece of each.
"""

import copy
import functools
import math
import os
import zipfile
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_video.core.errors import UserError

CHECKPOINT_FORMAT = 1
RECORD = "lightning_video"  # the entry that describes the rest of a checkpoint
MAIN = "main.pt"
_MARK = "sharded_tensor"


class Piece(NamedTuple):
    """One rank's part of a tensor. Flattened and joined in rank order, the parts are the tensor and some padding."""

    local: Tensor
    shape: Sequence[int]


class Sharded(NamedTuple):
    """A sharded tensor in a checkpoint that has been read. It takes no memory until it is joined."""

    piece: Callable[[int], Tensor]  # by the rank that wrote it
    writers: int
    shape: Sequence[int]


def joined(pieces: Iterable[Tensor], shape: Sequence[int]) -> Tensor:
    return torch.cat([piece.flatten() for piece in pieces])[: math.prod(shape)].view(*shape)


def whole(value: Tensor | Sharded) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return joined(map(value.piece, range(value.writers)), value.shape)


def converted(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """Apply `convert` to the leaves of nested dicts and lists. A shard marker counts as a leaf."""
    if isinstance(tree, dict) and _MARK not in tree:
        return {key: converted(value, convert) for key, value in tree.items()}
    return [converted(value, convert) for value in tree] if isinstance(tree, list) else convert(tree)


def split(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], list[Tensor]]:
    """Split a checkpoint into the contents of `main.pt` and this rank's shard."""
    pieces: list[Tensor] = []

    def mark(value: Any) -> Any:
        if not isinstance(value, Piece):
            return value
        pieces.append(value.local.detach())
        return {_MARK: len(pieces) - 1, "shape": list(value.shape)}

    return converted(checkpoint, mark), pieces


def shard_name(rank: int) -> str:
    return f"shard_{rank:05d}.pt"


def write_file(value: Any, path: Path) -> None:
    """Save `value` with `torch.save`, and wait until the bytes are on disk."""
    with path.open("wb") as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:  # torch's archive writer hides the OSError behind one of its own
            raise error.__context__ if isinstance(error.__context__, OSError) else OSError(str(error)) from None
        file.flush()
        os.fsync(file.fileno())


def check_format(found: Any, newest: int, path: Path | str) -> None:
    if found is None:
        raise UserError(f"{path} was not written by lightning_video: it has no format version")
    if not isinstance(found, int):
        raise UserError(f"{path} has format {found!r}; give a whole number, such as {newest}")
    if found > newest:
        raise UserError(f"{path} has format {found}, and this release reads up to {newest}; upgrade lightning_video")


class DamagedError(UserError):
    pass


def _version(path: Path) -> tuple[int, ...]:
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


@functools.cache
def _is_intact(path: Path, start: Fraction, end: Fraction, *version: int) -> bool:
    """Verify the checksums of the entries that begin in this part of an archive. It is cached for each `version`."""
    size = path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        archive.filelist = [each for each in archive.filelist if start <= Fraction(each.header_offset, size) < end]
        return archive.testzip() is None


def _read_file(path: Path, verified: tuple[Fraction, Fraction] | None = None) -> Any:
    try:
        if verified and not _is_intact(path, *verified, *_version(path)):
            raise ValueError
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except PermissionError as error:
        raise UserError(f"{path} may not be read; correct its permissions") from error
    except Exception as error:  # a damaged archive fails in many ways
        cause = type(error).__name__ if error.args else "a checksum is wrong"
        raise DamagedError(f"{path} is damaged ({cause})") from error


def read_checkpoint(path: Path, verify: bool = False, rank: int = 0, ranks: int = 1) -> dict[str, Any]:
    """Map a checkpoint into memory. A shard is opened when it is verified, or else when it is first needed.

    `verify` reads all of it, once in a process, to check its checksums. Several `ranks` each check their part.
    """
    start, end = Fraction(rank, ranks), Fraction(rank + 1, ranks)
    checkpoint = _read_file(path / MAIN if path.is_dir() else path, (start, end) if verify else None)
    record = checkpoint.get(RECORD, {}) if isinstance(checkpoint, dict) else {}
    check_format(record.get("format"), CHECKPOINT_FORMAT, path)
    if not path.is_dir():
        return dict(checkpoint)
    count = checkpoint["shards"]
    shards = {
        number: _read_file(path / shard_name(number), (start * count - number, end * count - number))
        for number in range(math.floor(start * count), math.ceil(end * count))
        if verify
    }

    def piece(index: int, number: int) -> Tensor:
        if number not in shards:
            shards[number] = _read_file(path / shard_name(number))
        return torch.as_tensor(shards[number][index])

    def join(value: Any) -> Any:
        is_marker = isinstance(value, dict)
        return Sharded(functools.partial(piece, value[_MARK]), count, value["shape"]) if is_marker else value

    return dict(converted(checkpoint, join))


@functools.lru_cache(32)
def _record(path: Path, *versions: tuple[int, ...]) -> Any:
    return converted(read_checkpoint(path)[RECORD], lambda value: None if isinstance(value, Tensor) else value)


def read_record(path: Path) -> dict[str, Any]:
    """Return a checkpoint's record, without its sample clips. It is cached, as a run reads it dozens of times."""
    try:
        versions = [_version(file) for file in (path.iterdir() if path.is_dir() else [path])]
    except OSError:
        return dict(_record.__wrapped__(path))  # the uncached read raises a clearer error
    return dict(copy.deepcopy(_record(path, *versions)))
