"""Reading CSV with any usual separator, JSON and JSON Lines. A `TableSpec` says what a row looks like."""

import csv
import itertools
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lightning_video.core.errors import UserError
from lightning_video.datasets import json_files
from lightning_video.datasets.columns import plain
from lightning_video.datasets.json_files import Record
from lightning_video.datasets.text_files import START, lines_of, read_text, skimmed, skimmed_lines
from lightning_video.media import limits

TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_ONE_COLUMN = "\0"  # a separator that no text holds
_SEPARATORS = (_ONE_COLUMN, "\t", ",", ";", "|")
_TITLE_ROWS = 20  # the most title rows above a table

log = logging.getLogger(__name__)

csv.field_size_limit(2**31 - 1)  # the default would refuse long cells; `limits` bounds the file instead


class TableSpec(NamedTuple):
    """How to recognise and read one kind of table."""

    wanted: str = ""  # advice for the error about a file that is not such a table
    is_header: Callable[[list[str]], bool] = lambda cells: False
    columns_of: Callable[[list[str]], list[str] | None] = lambda cells: None  # names headerless columns
    known: Collection[str] = ()  # the normalised names of the columns that are read; none may appear twice
    prose: Collection[str] = ()  # columns that, if last, may hold the separator without quotes
    subject: Callable[[dict[str, str]], str] = lambda record: ""  # the file that a row names, if it exists
    entries: Callable[[Any], list[Any] | None] = lambda value: None  # splits a JSON value into rows, or gives None


class Layout(NamedTuple):
    separator: str
    columns: list[str]
    start: int  # lines before the first row
    has_header: bool


def _split_loosely(line: str, separator: str) -> list[str]:
    """Split a line that is not valid CSV. Quotes that do not enclose a whole cell are kept as text."""
    mark = re.escape(separator)
    cells = re.findall(rf'{mark}(?: *"((?:[^"]|"")*)" *(?={mark}|$)|([^{mark}]*))', separator + line)
    return [quoted.replace('""', '"') or bare for quoted, bare in cells]


def _rows(lines: Sequence[str], separator: str, start: int = 0) -> Iterator[tuple[int, int, list[str]]]:
    """Yield each row's first line, end line and cells. A stray quote affects only its own row."""
    while start < len(lines):
        first, rest = start, (lines[index] + "\n" for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                yield start, (start := first + reader.line_num), cells
        except csv.Error:
            yield start, start + 1, _split_loosely(lines[start], separator)
            start += 1


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def _layout_for(lines: list[str], separator: str, shape: TableSpec) -> Layout | None:
    """Find the layout for one separator. A possible row counts as a title only if it is narrower or set apart."""
    widest, headerless = 0, None
    for first, end, cells in itertools.islice(_rows(lines, separator), _TITLE_ROWS):
        if not (cells := _trimmed(cells)):
            widest = 0
        elif shape.is_header(cells) and (headerless is None or widest < max(len(cells), 2)):
            return Layout(separator, cells, end, True)
        elif headerless is None and widest < _filled(cells) and (columns := shape.columns_of(cells)):
            headerless = Layout(separator, columns, first, False)
        widest = max(widest, _filled(cells))
    return headerless


def layout_of(start: str, shape: TableSpec) -> Layout | None:
    """Detect the layout. A header wins over a headerless row, then the earlier start, then more columns."""
    lines, separators = start.replace("\ufeff", "").split("\n"), list(_SEPARATORS)
    if declared := re.fullmatch(r'"?sep=([^"])"?[,;\s]*', lines[0], re.IGNORECASE):  # Excel's separator line
        lines[0], separators = "", [declared[1]]
    first = next(filter(str.strip, lines), "")
    separators.sort(key=lambda separator: not first.endswith(separator))  # spreadsheets may end a lone column with it
    layouts = filter(None, (_layout_for(lines, separator, shape) for separator in separators))
    return min(layouts, key=lambda each: (not each.has_header, each.start, -len(each.columns)), default=None)


def _skimmed_rows(path: Path, layout: Layout) -> Iterator[object]:
    """Yield rows for counting, but only if there are too many lines, which are quicker to count."""
    with suppress(csv.Error):  # the rows are then counted as they are read
        if next(itertools.islice(skimmed_lines(path), limits.MOST_ROWS, None), None):
            with skimmed(path) as stream:
                lines = itertools.islice(stream, layout.start, None)
                yield from filter(any, csv.reader(lines, delimiter=layout.separator, skipinitialspace=True))


class _Delimited:
    def __init__(self, path: Path, shape: TableSpec) -> None:
        with skimmed(path) as stream:
            layout = layout_of(start := stream.read(START), shape)
        if layout is None and start.strip():
            number, line = next(lines_of(start))
            raise UserError(
                f"{path} starts with neither a header nor a row (line {number} is {line[:80]!r}); {shape.wanted}"
            )
        limits.check_table(path, _skimmed_rows(path, layout) if layout else ())
        self.path, self.shape, self.text = path, shape, read_text(path)
        self.lines = self.text.split("\n")
        layout = layout_of(self.text[:START], shape) or Layout(_ONE_COLUMN, [""], len(self.lines), True)
        self.separator, self.columns, self.start, has_header = layout
        names = [name for name in map(plain, self.columns) if name in shape.known]
        for name in (name for name in names if names.count(name) > 1):
            raise UserError(f"{path} has two columns named '{name}'; rename the one that is not to be read")
        if any(map(str.strip, self.lines[: self.start - has_header])):
            log.info("The first row of %s is on line %d; what is above it is a heading.", path, self.start + 1)
        self.is_open_ended = not has_header and plain(self.columns[-1]) in shape.prose

    def _check_width(self, first: int, end: int, cells: list[str]) -> None:
        """Without a header, separators in the last cell count as text only if they are spaced as in a sentence."""
        line, used = self.lines[first], len(self.columns)
        others = _SEPARATORS[1:] if self.separator == _ONE_COLUMN and end == first + 1 else ()
        for separator, parts in [(self.separator, cells), *((s, _split_loosely(line, s)) for s in others if s in line)]:
            if (width := len(_trimmed(parts))) > used:
                spaced = [cell.startswith(" ") for cell in _trimmed(line.split(separator))[1:]]
                if any(spaced[: used - 1]) or not all(spaced[used - 1 :]):
                    raise UserError(
                        f"{self.path} has no header that names its columns, and {separator!r} parts line {first + 1} "
                        f"into {width} cells; {self.shape.wanted}"
                    )

    def _record(self, index: int, cells: list[str]) -> Record:
        last, line = len(self.columns) - 1, self.lines[index]
        if _filled(cells[last + 1 :]):
            parts = line.split(self.separator, last)
            if plain(self.columns[last]) not in self.shape.prose or any(p.lstrip().startswith('"') for p in parts):
                fault = f"has more cells than there are columns; quote those that hold {self.separator!r}"
                return Record(f"line {index + 1}", None, fault)
            cells = [*cells[:last], parts[last].rstrip(self.separator)]  # typed without quotes
        return Record(f"line {index + 1}", dict(zip(self.columns, cells, strict=False)))

    def _line_record(self, index: int) -> Record:
        return self._record(index, _split_loosely(self.lines[index], self.separator))

    def _hides_rows(self, first: int, end: int, cells: list[str]) -> bool:
        """Whether a multi-line cell is really several rows between two stray quotes, judging by the files they name."""
        opening, closing = (self.shape.subject(self._line_record(index).value or {}) for index in (first, end - 1))
        return bool(opening and closing) and closing not in cells and self.text.count(closing) == 1

    def __iter__(self) -> Iterator[Record]:
        for first, end, cells in _rows(self.lines, self.separator, self.start):
            if end - first > 1 and self._hides_rows(first, end, cells):
                if self.separator != "\t":  # in TSV, most programs do not escape quotes
                    raise UserError(
                        f"lines {first + 1} to {end} of {self.path} may be one row or several, for a quote opens in "
                        "the first and closes in the last; enclose each cell that holds a quote, and double that quote"
                    )
                yield from (self._line_record(index) for index in range(first, end) if self.lines[index].strip())
            elif _filled(cells) and cells[: len(self.columns)] != self.columns:  # merged files repeat their header
                if self.is_open_ended:
                    self._check_width(first, end, cells)
                yield self._record(first, cells)


def read_table(path: Path, shape: TableSpec) -> Iterator[Record]:
    """Yield the records: a CSV row as a dict by column name, and a JSON entry as it is written.

    A file beyond the limits is refused before it is read into memory.
    """
    is_json = path.suffix.lower() in JSON_SUFFIXES
    records = json_files.records(path, shape.entries) if is_json else _Delimited(path, shape)
    for count, record in enumerate(records, 1):
        if count > limits.MOST_ROWS:
            raise limits.rows_refusal(path)
        yield record
