"""Row files: little-endian int32 without a header, each row a padded text and then frames of codes.

A JSON file of the same stem says what the rows were made for.
"""

import logging
import math
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_video.core.checkpoint_file import check_format
from lightning_video.core.errors import UserError, suggestion
from lightning_video.core.files import publishing, remove, write_json
from lightning_video.datasets.json_files import read_json

FORMAT = 1
TYPE = np.dtype("<i4")
MAX_SCANNED = 2**26  # values that are checked before a run; the rest are checked as they are read
ROWS_AT_ONCE = 4096

log = logging.getLogger(__name__)


class RowFormat(NamedTuple):
    """The layout and tokenizers that a model expects of its rows."""

    text_length: int
    frames: int
    grid: list[int]
    codes: int
    vocabulary: int
    pad: int
    sep: int
    boi: int
    codec: str  # fingerprints of the two tokenizers
    text: str

    @property
    def width(self) -> int:
        return self.text_length + self.frames * self.grid[0] * self.grid[1]


_RECORDED = [name for name in RowFormat._fields if name != "vocabulary"]
_SETTINGS = {name: f"model.{name} of the image model" for name in ("text_length", "grid")} | {"frames": "regime.frames"}
_SETTINGS |= dict.fromkeys(("codes", "codec"), "codec.weights") | {"text": "text.weights and text.unit"}


def write_rows(path: Path, rows: Iterable[Tensor], form: RowFormat, held_out: int) -> int:
    """Write blocks `[N, width]` and return the number of rows. The last `held_out` rows are for validation."""
    count = 0
    with publishing(path) as draft:
        with draft.open("wb") as file:
            for block in rows:
                file.write(block.numpy().astype(TYPE).tobytes())
                count += len(block)
        remove(path)  # so that a kill cannot leave old rows beside a new description
        stored = {name: getattr(form, name) for name in _RECORDED}
        write_json(path.with_suffix(".json"), {"format": FORMAT, **stored, "rows": count, "held_out": held_out})
    return count


def _is_whole(value: Any, least: int = 0) -> bool:
    return type(value) is int and value >= least


class RowFile:
    """A memory-mapped row file. It is mapped on first use, so that each loader worker has its own map."""

    def __init__(self, path: Path) -> None:
        self.path, self.json = path, path.with_suffix(".json")
        self._map: np.ndarray | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_map": None}

    @cached_property
    def facts(self) -> dict[str, Any]:
        """The contents of the JSON file. Every entry but `format` is optional."""
        if not self.path.is_file() or self.path == self.json:
            raise UserError(f"{self.path} is no row file; give one, such as the rows.bin that prepare writes")
        if not self.json.is_file():
            log.warning("There is no %s, so the rows are taken to have this run's layout and tokenizers.", self.json)
            return {}
        try:
            facts = {**read_json(self.json)}
        except (UserError, TypeError) as error:
            raise UserError(f"{self.json} is not a JSON object ({error}); restore it") from error
        check_format(facts.pop("format", None), FORMAT, self.json)
        for name, value in facts.items():
            if name not in (known := [*_RECORDED, "rows", "held_out"]):
                raise UserError(f"{self.json} has the unknown entry '{name}'; {suggestion(name, known)}")
            if name == "grid" and not (type(value) is list and [_is_whole(n, 1) for n in value] == [True, True]):
                raise UserError(f"{self.json} has grid={value!r}; give [rows, columns]")
            if name not in ("grid", "codec", "text") and not _is_whole(value):
                raise UserError(f"{self.json} has {name}={value!r}; give a whole number")
        return facts

    def open(self, form: RowFormat) -> None:
        """Check that the file matches `form`, and scan its ids."""
        for name in _RECORDED:
            if (found := self.facts.get(name, wanted := getattr(form, name))) != wanted:
                raise UserError(
                    f"{self.json} has {name}={found}, but this run has {wanted}; prepare the rows again with this "
                    f"experiment, or change {_SETTINGS.get(name, 'text.specials')}"
                )
        size, stride = self.path.stat().st_size, form.width * TYPE.itemsize
        self.form, self.count, self._map = form, size // stride, None
        if not size or size % stride:
            raise UserError(
                f"{self.path} has {size} bytes, which is not one or more whole rows of {stride} ({form.text_length} "
                f"text ids and {form.frames} frames of {form.grid[0]}x{form.grid[1]}); copy or prepare it again"
            )
        if self.facts.get("rows", self.count) != self.count:
            stored = self.facts["rows"]
            raise UserError(
                f"{self.path} has {self.count} rows, but {self.json} says {stored}; copy or prepare it again"
            )
        scanned = np.arange(0, self.count, math.ceil(self.count * form.width / MAX_SCANNED))
        for start in range(0, len(scanned), ROWS_AT_ONCE):
            self.read(scanned[start : start + ROWS_AT_ONCE])

    def read(self, numbers: np.ndarray) -> Tensor:
        form = self.form
        if self._map is None:
            try:
                self._map = np.memmap(self.path, TYPE, "r", shape=(self.count, form.width))
            except OSError as error:
                raise UserError(f"{self.path} cannot be read ({error.strerror}); check its permissions") from error
        rows = self._map[numbers].astype(np.int64)
        text, codes = rows[:, : form.text_length], rows[:, form.text_length :]
        for kind, ids, low, high in (("frame", codes, 0, form.codes), ("text", text, form.codes, form.vocabulary)):
            if len(wrong := np.argwhere((ids < low) | (ids >= high))):
                row, column = wrong[0]
                raise UserError(
                    f"{self.path} has the {kind} id {ids[row, column]} in row {numbers[row]}, outside {low} to "
                    f"{high - 1}; prepare the rows again, or give the layout and tokenizers that they were made with"
                )
        if len(empty := np.flatnonzero((text == form.pad).all(1))):
            raise UserError(f"{self.path} has only padding as the text of row {numbers[empty[0]]}; give it a caption")
        return torch.from_numpy(rows)
