"""JSONL annotations for removal. Each line names a picture or clip, its task and its mask."""

import json
import logging
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lightning_video.core.errors import UserError, about, suggestion
from lightning_video.core.files import absolute
from lightning_video.datasets.columns import SPLIT, Split, cut_in, fields_of, plain, split_in
from lightning_video.datasets.tables import TableSpec, read_table

SUFFIX = ".jsonl"  # a run keeps a copy of every such file that its data's `path` and `*_path` settings name
PROMPTS = ("background", "foreground")

Kind = Literal["image", "video"]

log = logging.getLogger(__name__)


class Row(NamedTuple):
    source: Path  # the row's `image` or `video`
    foreground: bool  # the mask outlines an object to draw; otherwise the hole is to be filled with background
    mask: Path | None
    target: Path | None  # the source without the object, which makes this a paired row
    where: str  # the file and line, for messages
    split: Split | None = None
    cut: tuple[int, ...] | None = None  # frames [first, end) of the video, its mask and its target


def _path(entry: dict[str, Any], key: str, folder: Path) -> Path | None:
    if (name := entry.get(key)) in (None, ""):
        return None
    if not isinstance(name, str) or "\0" in name:
        raise UserError(f'"{key}" is {json.dumps(name)}; write a path in quotes')
    spellings = dict.fromkeys([name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))])  # macOS uses NFD
    paths = [folder / Path(spelling.replace("\\", "/")).expanduser() for spelling in spellings]
    return next((path for path in paths[1:] if not paths[0].exists() and path.exists()), paths[0])


def _fields(entry: dict[str, Any], kind: Kind) -> dict[str, Any]:
    """Normalise the keys of a row, so that `Mask`, `masks` and `mask_path` all name the mask."""
    fields: dict[str, Any] = {}
    for key, value in entry.items():
        known = re.fullmatch(rf"({kind}|mask|target|prompt|{SPLIT})s?(path|file|filename)?", plain(key))
        if known and value not in (None, "") and fields.setdefault(known[1], value) != value:
            raise UserError(f'"{key}" names a second {known[1]}; keep one')
    return fields


def _row(entry: Any, kind: Kind, folder: Path, where: str) -> Row | None:
    """Parse one row. Returns None for a row of the test split."""
    if isinstance(entry, list) and len(entry) > 1:
        entry = entry[1]
    if not isinstance(entry, dict):
        raise UserError(f'not an object; write {{"{kind}": ..., "prompt": "background"}}')
    fields = _fields(entry, kind)
    source, mask, target = (_path(fields, key, folder) for key in (kind, "mask", "target"))
    if source is None:
        raise UserError(f'there is no "{kind}"; add the path of one')
    if (prompt := plain(str(fields.get("prompt")))) not in PROMPTS:
        raise UserError(f'"prompt" is {json.dumps(fields.get("prompt"))}; {suggestion(prompt, PROMPTS)}')
    if mask is None and (target or prompt == "foreground"):
        raise UserError(f'a {"paired" if target else prompt} row needs a "mask" that outlines the object; add one')
    if target and prompt == "foreground":
        raise UserError('a row with a "target" teaches removal; make its prompt "background"')
    split, cut = split_in(fields), cut_in(fields_of(entry)) if kind == "video" else None
    return None if split == "test" else Row(source, prompt == "foreground", mask, target, where, split, cut)


def _rows(path: Path, kind: Kind) -> list[Row]:
    if not path.is_file() or path.suffix.lower() != SUFFIX:
        problem = f"is not a {SUFFIX} file" if path.exists() else "does not exist"
        raise UserError(f"'{path}' {problem}; give a {SUFFIX} file of annotations")

    def entries(value: Any) -> list[Any] | None:
        """Accept a list of rows. A list whose first item is not a row is itself one row."""
        first = value[0] if isinstance(value, list) and value else None
        return value if isinstance(first, list) or (isinstance(first, dict) and kind in _fields(first, kind)) else None

    rows = []
    for place, entry, fault in read_table(path, TableSpec(entries=entries)):
        with about(where := f"{path}, {place}"):
            if fault:
                raise UserError(f"it {fault}")
            rows.append(_row(entry, kind, path.parent, where))
    if None in rows:
        log.warning("Left out %d rows of %s, whose split is test.", rows.count(None), path)
    return [row for row in rows if row is not None]


def unmarked(rows: list[Row]) -> list[Row]:
    """Drop splits and cuts, to resume a run that was started before they were read."""
    if any(row.split or row.cut for row in rows):
        log.warning("This run does not read the rows' splits and cuts, as it never has. A new run would.")
    return [row._replace(split=None, cut=None) for row in rows]


def read_annotations(paths: str | Path | Sequence[str | Path], kind: Kind) -> list[Row]:
    """The rows of these files, in order. Paths in a row are relative to its file.

    A malformed line is an error. A row that names a missing file is reported and left out.
    """
    files = [absolute(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]
    rows = []
    for row in [row for file in files for row in _rows(file, kind)]:
        if missing := [path for path in (row.source, row.mask, row.target) if path and not path.exists()]:
            log.warning("Skipped %s: %s does not exist.", row.where, missing[0])
        else:
            rows.append(row)
    if not rows:
        named = ", ".join(map(str, files))
        raise UserError(f"there is no usable row in '{named}'; add rows, with paths relative to that file")
    return rows
