"""Writes that either finish or leave the old file alone."""

import itertools
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_video.core.errors import UserError

PARTIAL = ".partial-"


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def draft_of(path: Path) -> Path:
    """A new name beside `path`, for something that is not whole."""
    return path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}{path.suffix}")


def discard(path: Path) -> None:
    """Remove a file or folder so that a kill cannot leave half of it under its name."""
    if path.exists():
        remove(path.replace(draft_of(path)))


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a sibling name to write a file or folder to; it is renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(path)
    try:
        yield draft
        draft.replace(path)
    finally:
        remove(draft)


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
    """Refuse a path that could not be made, without making it."""
    holder = next(folder for folder in path.parents if folder.exists())
    if not holder.is_dir() or not os.access(holder, os.W_OK):
        raise UserError(f"{holder} is not a folder that can be written to; give another place")


def absolute(path: str | os.PathLike[str]) -> Path:
    """A link to a file keeps its own name and folder, which say what the file is and what belongs to it."""
    given = Path(path).expanduser()
    return given.parent.resolve() / given.name if given.is_file() else given.resolve()
