"""Atomic writes: a file or folder is written under a temporary name, its draft, and then renamed."""

import errno
import fcntl
import itertools
import json
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning_video.core.errors import UserError, WriteError

PARTIAL = ".partial-"
_DRAFT = re.compile(rf"({re.escape(PARTIAL)}[0-9a-f]{{8}})(\.[^.]*)?")
_LOCK = ".writing"  # the suffix of the file that a draft's writer keeps locked
_IDLE = 24 * 3600  # seconds after which a draft without a lock file counts as abandoned
_MAX_LISTED = 2000  # a folder with more entries, such as a cache, is not listed before every write

_large_folders: set[Path] = set()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def draft_of(path: Path) -> Path:
    """A unique temporary name beside `path`."""
    return path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}{path.suffix}")


def is_draft(path: Path) -> bool:
    return bool(_DRAFT.fullmatch(path.name))


def _is_abandoned(draft: Path) -> bool:
    """Whether its writer is gone. The system releases a lock when its process ends, even by a kill."""
    try:
        with draft.with_suffix(_LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
    except FileNotFoundError:
        return all(path.lstat().st_mtime < time.time() - _IDLE for path in (draft, *draft.rglob("*")))


def clear_abandoned(folder: Path) -> None:
    """Remove the drafts that killed processes have left in `folder`."""
    names = []
    with suppress(OSError):
        names = [] if folder in _large_folders else os.listdir(folder)  # noqa: PTH208
    if len(names) > _MAX_LISTED:
        _large_folders.add(folder)
    for name in sorted(filter(_DRAFT.fullmatch, names), key=lambda name: name.endswith(_LOCK)):
        with suppress(OSError):  # it is locked, belongs to another user, or is gone
            if _is_abandoned(folder / name):
                remove(folder / name)


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`. It is removed after the block, or after a kill by the next writer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_abandoned(path.parent)
    draft = draft_of(path)
    with draft.with_suffix(_LOCK).open("wb") as lock:
        with suppress(OSError):  # without lock support, no draft is taken for abandoned either
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield draft
        finally:
            remove(draft)
            draft.with_suffix(_LOCK).unlink(missing_ok=True)


def discard(path: Path) -> None:
    """Remove a file or folder so that a kill cannot leave half of it under its name."""
    if not path.is_dir():
        return remove(path)
    try:
        with drafting(path) as draft:
            path.replace(draft)
    except OSError:  # NFS keeps a folder while a file of it is open, as a resumed checkpoint's is; the draft goes later
        if path.exists():
            raise


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OS error during a write into a `WriteError`, whichever library reports it."""
    try:
        yield
    except Exception as error:
        quoted = re.search(r"(?:\(os error |\[Errno |errno = )(\d+)", str(error))  # by safetensors, copytree, HDF5
        number = getattr(error, "errno", None) or (int(quoted[1]) if quoted else 0)
        if number not in errno.errorcode or (isinstance(error, UserError) and not isinstance(error, WriteError)):
            raise
        raise WriteError(number, os.strerror(number), str(path)) from error


def _obey_umask(draft: Path) -> None:
    """Give every file the lock file's mode, which follows the umask. Some libraries and copies set their own."""
    with suppress(OSError):  # some file systems have no modes
        plain = stat.S_IMODE(draft.with_suffix(_LOCK).stat().st_mode)
        for path in (draft, *draft.rglob("*")):
            found = path.lstat()
            if stat.S_ISDIR(found.st_mode):
                path.chmod(plain | (plain & 0o444) >> 2 | found.st_mode & stat.S_ISGID)
            elif stat.S_ISREG(found.st_mode) and found.st_nlink == 1:
                path.chmod(plain)


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a sibling name to write a file or folder to; it is renamed to `path` if the block succeeds."""
    with writing(path), drafting(path) as draft:
        yield draft
        _obey_umask(draft)
        draft.replace(path)


def write_text(path: Path, text: str) -> None:
    with publishing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def is_taken(folder: Path) -> bool:
    """Whether writing a new folder here would mix with, or replace, something else."""
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


def unused(path: Path) -> Path:
    """`path`, or if that exists the first of `path_2`, `path_3` and so on that does not."""
    numbered = (path.with_name(f"{path.stem}_{n}{path.suffix}") for n in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not name.exists())


def check_writable(path: Path) -> None:
    """Refuse a path that could not be created, without creating it."""
    holder = next(folder for folder in path.parents if folder.exists())
    if not holder.is_dir() or not os.access(holder, os.W_OK):
        raise UserError(f"{holder} is not a folder that can be written to; give another place")


def absolute(path: str | os.PathLike[str]) -> Path:
    """Resolve `path`, but not a final link to a file: its own name and folder identify its kind and its sidecars."""
    given = Path(path).expanduser()
    return given.parent.resolve() / given.name if given.is_file() else given.resolve()
