"""Writing tables as spreadsheet-safe CSV and as aligned text."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_video.core.files import publishing

_FORMULA = tuple("=+-@")
_NEGATIVE = re.compile(r"-(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?")


def _as_text(value: Any) -> Any:
    """Prefix an apostrophe to a cell that a spreadsheet would run as a formula."""
    if isinstance(value, str) and (value.lstrip().startswith(_FORMULA) or value.startswith(("\t", "\r"))):
        return value if _NEGATIVE.fullmatch(value) else f"'{value}"
    return value


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write rows, with columns in order of first use. The byte-order mark tells Excel that the file is UTF-8."""
    listed = list(rows)
    columns = list(dict.fromkeys(name for row in listed for name in row))
    with publishing(path) as draft, draft.open("w", newline="", encoding="utf-8-sig", errors="replace") as file:
        lines: list[list[Any]] = [columns, *([row.get(name) for name in columns] for row in listed)]
        csv.writer(file).writerows(map(_as_text, line) for line in lines)


def aligned(lines: Sequence[Sequence[str]], left: int = 1) -> str:
    """Align the first `left` columns to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    formats = [f"{'<' if index < left else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)
