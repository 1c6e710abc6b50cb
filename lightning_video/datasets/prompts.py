"""Files of prompts: plain text, or a table."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_video.core.errors import UserError
from lightning_video.datasets.columns import CAPTIONS, caption_column, caption_in, fields_of, first_text, plain, tidy
from lightning_video.datasets.locating import is_media
from lightning_video.datasets.tables import JSON_SUFFIXES, TABLE_SUFFIXES, TableSpec, layout_of, read_table
from lightning_video.datasets.text_files import lines_of, read_lines, start_of
from lightning_video.media import limits


def _entries(value: Any) -> list[Any] | None:
    """The entries of a list, of an object that holds one, or of an object keyed by file or number."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        return None
    if column := caption_column(fields := fields_of(value)):
        if isinstance(own := fields[column], list | dict):
            return _entries(own)
        if not column.endswith("description"):  # a description may be that of the whole file
            return None
    if len(lists := [each for each in value.values() if isinstance(each, list)]) == 1 and not any(map(is_media, value)):
        return lists[0]
    if not all(key.isdecimal() or is_media(key) for key in value):
        return None
    return [first_text(each) if is_media(key) and isinstance(each, list) else each for key, each in value.items()]


def _is_header(cells: list[str]) -> bool:
    """Whether the cells are a header, rather than a prompt such as "a poster, text, bold"."""
    names = [name for name in map(plain, cells) if name in CAPTIONS]
    is_certain = any("prompt" in name or "caption" in name for name in names)
    return is_certain or (bool(names) and all(len(cell.split()) < 2 or cell.istitle() for cell in cells))


SPEC = TableSpec(
    wanted="add a header with a column named prompt, or save whole lines as .txt",
    is_header=_is_header,
    columns_of=lambda cells: ["prompt"],
    known=CAPTIONS,
    prose=CAPTIONS,
    entries=_entries,
)


def _check_first_line(path: Path) -> None:
    """Refuse a one-column table whose first line could be a title, a header or a prompt."""
    if (layout := layout_of(start := start_of(path), SPEC)) is None or len(layout.columns) > 1:
        return
    lines = [(number, line.strip(' \t,;|"\ufeff')) for number, line in lines_of(start)]
    rows = [(number, line) for number, line in lines if line and line.lower() != "sep="]
    if not rows:
        return
    number, first = rows[0]
    if layout.has_header:
        if number < layout.start:
            raise UserError(
                f"line {layout.start} of {path}, {layout.columns[0]!r}, may be a header below a title, or a prompt; "
                "make the first line the header prompt, or save whole lines as .txt"
            )
        return
    is_short = all(len(cell.split()) < 3 for cell in re.split(r"[\t,;|]", first))
    is_only_word = re.fullmatch(r"[!-~]+", first) and any(" " in line for _, line in rows)
    if is_only_word or (is_short and re.search("prompt|caption|_", first, re.IGNORECASE)):
        raise UserError(f"line {number} of {path}, {first[:80]!r}, may be a header or a prompt; {SPEC.wanted}")


def _from_table(path: Path) -> Iterator[str]:
    for place, value, fault in read_table(path, SPEC):
        if isinstance(value, list):
            fault = 'is a list, whose items have no names; write a text, or {"prompt": ...}'
        prompt = caption_in(fields_of(value)) if isinstance(value, dict) else first_text(value)
        if fault or not prompt.strip():
            raise UserError(f"{place} of {path} " + (fault or 'has no "prompt"; add one, or remove the row'))
        yield tidy(prompt)
    if path.suffix.lower() in TABLE_SUFFIXES:
        _check_first_line(path)


def read_prompts(path: Path) -> list[str]:
    """Read a table's prompt column, or else each line that is not blank, verbatim."""
    if not path.is_file():
        raise UserError(f"{path} is not a file; give a text file with one prompt on each line, or a table")
    is_table = path.suffix.lower() in (*TABLE_SUFFIXES, *JSON_SUFFIXES)
    if not (prompts := list(_from_table(path) if is_table else (line.strip() for _, line in read_lines(path)))):
        raise UserError(f"{path} holds no prompt; write one on each line")
    if max(map(len, prompts)) > limits.LARGEST_CAPTION:
        raise UserError(f"{path} has too long a prompt: the limit is {limits.LARGEST_CAPTION // 2**20} MiB; split it")
    return prompts
