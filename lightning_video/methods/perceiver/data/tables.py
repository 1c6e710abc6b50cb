"""Tables that give a class to each text, picture or name."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lightning_video.core.errors import UserError, about, suggestion
from lightning_video.datasets.columns import SPLIT, fields_of, plain, split_in, tidy, whole
from lightning_video.datasets.tables import TableSpec, layout_of, read_table
from lightning_video.datasets.text_files import start_of

# Normalised column names, the likeliest first.
_LABELS = ("label", "labels", "goldlabel", "classindex", "class", "target", "category", "sentiment", "answer")
_ROW_NUMBERS = ("", "id", "idx", "index", "unnamed0")
_INDEX_AT_END = re.compile(r"(.*\S)\s+(\d+)")


class Labelled(NamedTuple):
    texts: tuple[str, ...]
    label: int
    split: str | None


def class_key(name: str) -> str:
    """Normalise a class name's whitespace and Unicode form."""
    return "_".join(unicodedata.normalize("NFC", name).split())


def _positional_columns(cells: list[str]) -> list[str]:
    return [*(f"text {number}" for number in range(1, len(cells))), "label"]


def _shape(wanted: str, is_label: Callable[[str], bool], names: Sequence[str]) -> TableSpec:
    def is_header(cells: list[str]) -> bool:
        if is_label(cells[-1]) or re.search(r"[\t;|]", "".join(cells)):  # a data row, split at a text's commas
            return False
        return len(cells) > 1 and any(plain(cell) in names and not is_label(cell) for cell in cells)

    return TableSpec(
        wanted=f"write {wanted}",
        is_header=is_header,
        columns_of=lambda cells: _positional_columns(cells) if len(cells) > 1 and is_label(cells[-1]) else None,
        known=(*names, SPLIT),
        entries=lambda value: value if isinstance(value, list) else None,
    )


def _rows(path: Path, shape: TableSpec, names: Sequence[str]) -> Iterator[tuple[str, list[str], str, str | None]]:
    """Yield each row's location, texts, label and split."""
    for place, record, fault in read_table(path, shape):
        where, fields = f"{place} of {path}", fields_of(record)
        if fault:
            raise UserError(f"{where} {fault}")
        with about(where):
            split = split_in(fields)
        label = next((name for name in names if name in fields), "")
        texts = [str(value).strip() for name, value in fields.items() if name not in (label, SPLIT, *_ROW_NUMBERS)]
        yield where, texts, str(fields[label]).strip() if label else "", split


def numbered(path: Path, count: int | None, wanted: str) -> list[Labelled]:
    """Read rows of a name and a class index, given as two columns or separated by a space."""
    names, rows = ("classindex", "classid", "label", "index", "idx", "id", "class", "target"), []
    shape = _shape(wanted, lambda cell: whole(cell) is not None, names)
    shape = shape._replace(columns_of=lambda cells: _positional_columns(cells) if _is_numbered(cells) else None)
    for where, texts, label, split in _rows(path, shape, names):
        if len(cells := list(filter(None, [*texts, label]))) == 1 and (parts := _INDEX_AT_END.fullmatch(cells[0])):
            cells = [parts[1].strip('"'), parts[2]]
        if len(cells) != 2 or (index := whole(cells[1])) is None or index < 0:
            raise UserError(f"{where} is {' '.join(cells)[:80]!r}; write {wanted}")
        if count is not None and index >= count:
            raise UserError(f"{where} has class {index}, but there are {count}; they count from 0")
        rows.append(Labelled((cells[0],), index, split))
    return rows


def _is_numbered(cells: list[str]) -> bool:
    return whole(cells[-1]) is not None if len(cells) > 1 else bool(_INDEX_AT_END.fullmatch(cells[0].strip()))


def labelled_texts(path: Path, targets: Sequence[Sequence[str]]) -> list[Labelled]:
    """Read rows of texts and a label. A label is a name, or an index unless that could be another class's name.

    Letter case counts only between names that differ in nothing else.
    """
    labels = {class_key(name): n for n, names in enumerate(targets) for name in names}
    indices = {str(n): n for n in range(len(targets))}
    if all(labels.get(index, n) == n for index, n in indices.items()):
        labels |= indices
    alike: dict[str, set[int]] = {}
    for name, n in labels.items():
        alike.setdefault(name.casefold(), set()).add(n)

    def class_of(label: str) -> int | None:
        if (key := class_key(label)) not in labels and len(same := alike.get(key.casefold(), set())) == 1:
            return min(same)
        return labels.get(key, labels.get(str(number)) if (number := whole(key)) is not None else None)

    wanted = "the texts and then the label on each line, or a header with a column named label"
    shape, rows = _shape(wanted, lambda cell: class_of(cell) is not None, _LABELS), list[Labelled]()
    if layout_of(start_of(path), shape) is None:  # so that the message can name the label that is wrong
        shape = shape._replace(columns_of=lambda cells: _positional_columns(cells) if len(cells) > 1 else None)
    for where, texts, label, split in _rows(path, shape, _LABELS):
        if not label or not texts or (rows and len(texts) != len(rows[0].texts)):
            raise UserError(f"{where} must have its texts and then its label, like the rows above it")
        if (found := class_of(label)) is None:
            fix = "the targets' names are numbers, so write names" if label in indices else suggestion(label, labels)
            raise UserError(f"{where} has the label '{label}'; {fix}")
        rows.append(Labelled(tuple(map(tidy, texts)), found, split))
    return rows
