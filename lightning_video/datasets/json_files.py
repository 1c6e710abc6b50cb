"""JSON and JSON Lines, within the limits on tables."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lightning_video.core.errors import UserError
from lightning_video.datasets.text_files import START, read_lines, read_text, skimmed
from lightning_video.media import limits

_DECODER = json.JSONDecoder(strict=False)  # lets a string hold a tab or a line break
_NO_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_CLOSED = re.compile(rb"\{,*+\}|\[,*+\]")
_BLOCK = 2**22


class Record(NamedTuple):
    place: str  # such as "line 3"
    value: Any
    fault: str = ""  # why there is no value, worded to follow `place` in a sentence


def _check_length(path: Path) -> None:
    """Refuse a list or object with too many entries. This counts commas, since the parser cannot stop early."""
    with skimmed(path) as stream:
        marks, in_string = b"", False
        while path.stat().st_size > limits.MOST_ROWS and (block := stream.read(_BLOCK)):
            while block.endswith("\\") and (more := stream.read(1)):
                block += more
            parts = block.encode().replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NO_STRUCTURE).split(b'"')
            marks, in_string = marks + b"".join(parts[in_string::2]), in_string == (len(parts) % 2 == 1)
            for _ in range(8):  # nesting levels; deeper ones are closed with the next block
                if b"," * limits.MOST_ROWS in marks:
                    raise limits.rows_refusal(path)
                marks, closed = _CLOSED.subn(b"", marks)
                if not closed:
                    break


def parsed(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError) as error:
        raise json.JSONDecodeError("it is nested too deeply, or a number is too long", text, 0) from error


def read_json(path: Path) -> Any:
    _check_length(path)
    try:
        return parsed(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON (line {error.lineno}: {error.msg}); correct it") from error


def _has_lines(path: Path) -> bool:
    """Whether the file is JSON Lines. If its first value cannot be parsed, the suffix and first bracket decide."""
    with skimmed(path) as stream:
        start = stream.read(START).lstrip("\ufeff \t\n")
    try:
        return bool(start[_DECODER.raw_decode(start)[1] :].strip())
    except (RecursionError, ValueError):
        return path.suffix.lower() != ".json" and not re.match(r"\[\s*[{\n]", start)


def _line(number: int, line: str) -> Record:
    try:
        return Record(f"line {number}", parsed(line.strip().removesuffix(",")))
    except json.JSONDecodeError as error:
        fault = f"is not valid JSON ({error.msg}); write one object a line, in double quotes"
        return Record(f"line {number}", None, fault)


def records(path: Path, entries: Callable[[Any], list[Any] | None]) -> Iterator[Record]:
    """Iterate over a file's records. `entries` splits a file's single value, or returns None if that is a record."""
    if _has_lines(path):
        return (_line(*each) for each in read_lines(path))
    if (found := entries(value := read_json(path))) is None:
        return iter([Record("line 1", value)])
    return (Record(f"entry {number}", entry) for number, entry in enumerate(found, 1))
