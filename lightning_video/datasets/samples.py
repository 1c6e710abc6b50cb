"""Turning the rows of a manifest into samples and skipped files."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from lightning_video.core.errors import UserError, about
from lightning_video.datasets import manifests
from lightning_video.datasets.columns import (
    Split,
    crop_in,
    cut_in,
    fields_of,
    split_in,
    tidy,
)
from lightning_video.datasets.locating import Locator
from lightning_video.datasets.manifests import Row


class Sample(NamedTuple):
    path: Path
    caption: str
    cut: tuple[int, ...] | None = None  # frames [first, end)
    crop: tuple[int, ...] | None = None  # x0, x1, y0, y1
    labelled_by: str = ""  # the model that wrote the caption, if it is marked as model-labelled
    split: Split | None = None  # the side that its manifest puts it on
    mask: Path | None = None  # the picture, video or frame folder that weights its loss


class Skipped(NamedTuple):
    path: Path
    reason: str


class Uncaptioned(Skipped):
    """A sample that lacks only its caption."""

    sample: Sample
    takes_sidecar: bool  # whether a new file beside it would be read

    @classmethod
    def of(cls, sample: Sample, reason: str, takes_sidecar: bool = False) -> Self:
        found = cls(sample.path, reason)
        found.sample, found.takes_sidecar = sample, takes_sidecar
        return found


class Withheld(Skipped):
    """A sample whose split is test. No other sample may bring its frames into training."""

    sample: Sample

    @classmethod
    def of(cls, sample: Sample, where: str) -> Self:
        found = cls(sample.path, f"its split is test in {where}, so it is left out of training and validation")
        found.sample = sample
        return found


class Scan(NamedTuple):
    samples: list[Sample]
    skipped: list[Skipped]


Found = Iterator[Sample | Skipped]
Rows = list[tuple[Row, Sample | Skipped]]


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def with_caption(sample: Sample, where: str) -> Sample | Skipped:
    if not sample.caption.strip():
        return Uncaptioned.of(sample, f"its caption is empty; write one in {where}")
    return sample._replace(caption=tidy(sample.caption))


def with_marks(sample: Sample, fields: Mapping[str, Any], where: str, training: bool) -> Sample | Skipped:
    """Apply the split, cut and crop of a manifest row or a JSON sidecar to a sample."""
    split = split_in(fields)
    try:
        marks: dict[str, Any] = {"cut": cut_in(fields), "crop": crop_in(fields), "split": split}
    except UserError as error:
        if split == "test" and training:  # its frames are in doubt, so all are kept out
            return Withheld.of(sample, f"{where} (and {error})")
        return Skipped(sample.path, str(error))
    for name, value in marks.items():
        if value and (own := getattr(sample, name)) not in (None, value):
            raise UserError(f"it gives {sample.path.name} the {name} {value}, but another file gives {own}; keep one")
    sample = sample._replace(**{name: value for name, value in marks.items() if value not in (None, "test")})
    return Withheld.of(sample, where) if split == "test" and training else sample


def located(row: Row, manifest: Path, locator: Locator) -> Path | Skipped:
    if row.fault:
        return Skipped(manifest, row.fault)
    try:
        if (found := locator.find(row.name)) is None:
            raise UserError(f"the file was not found; correct the path in {row.where}")
    except UserError as error:
        return Skipped(locator.written(row.name), str(error))
    return found


def _from_row(row: Row, place: Path | Skipped, training: bool) -> Sample | Skipped:
    if isinstance(place, Skipped):
        return place
    with about(row.where):
        sample = Sample(place, row.caption, labelled_by=row.labelled_by)
        item = with_marks(sample, fields_of(row.record), row.where, training)
    return with_caption(item, row.where) if isinstance(item, Sample) else item


def rows_in(table: Path, locator: Locator, marks: bool = False) -> list[Row]:
    try:
        rows = manifests.read_rows(table, locator, marks)
    except OSError as error:
        raise UserError(f"{table} cannot be read ({error.strerror}); correct its permissions") from error
    forks = ("._", ".DS_Store")  # macOS metadata files
    return [row for row in rows if not locator.written(row.name or "-").name.startswith(forks)]


def places(table: Path, rows: list[Row]) -> list[tuple[Row, Path | Skipped]]:
    locator = Locator(table.parent)
    return [(row, located(row, table, locator)) for row in rows]


def resolved(manifest: Path, rows: list[Row], training: bool) -> Rows:
    return [(row, _from_row(row, place, training)) for row, place in places(manifest, rows)]


def rows_of(manifest: Path, training: bool = False) -> Rows:
    """Read a manifest, and pair each row with its sample or the reason to skip it."""
    return resolved(manifest, rows_in(manifest, Locator(manifest.parent)), training)


def under_row(item: Sample | Skipped, row: Row, training: bool) -> Sample | Skipped:
    """Apply a captionless row's split, cut and crop to a clip that is captioned elsewhere."""
    if not isinstance(item, Sample | Uncaptioned):
        return item
    with about(row.where):
        sample = item if isinstance(item, Sample) else item.sample
        marked = with_marks(sample, fields_of(row.record), row.where, training)
    return item if isinstance(item, Uncaptioned) and isinstance(marked, Sample) else marked


def under_table(items: Iterable[Sample | Skipped], table: Path, rows: list[Row], training: bool) -> Found:
    """Apply a captionless table to the clips that it lists, and yield the others unchanged."""
    by_clip: dict[Path, list[Row]] = {}
    for row, place in places(table, rows):
        if row.fault:  # its clip would be trained on, whatever the row says
            raise UserError(row.fault)
        if isinstance(place, Skipped):
            yield place
        else:
            by_clip.setdefault(real(place), []).append(row)
    for item in items:
        own = by_clip.get(real(item.path), ()) if isinstance(item, Sample | Uncaptioned) else ()
        yield from [under_row(item, row, training) for row in own] or [item]
