"""Finds every caption that clips already have, even where training would not read it, so that none is duplicated."""

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lightning_video.core.errors import UserError
from lightning_video.datasets.listing import (
    UNREAD,
    Folder,
    Found,
    Rows,
    Sample,
    Skipped,
    Uncaptioned,
    Walk,
    real,
    rows_of,
    walked,
)
from lightning_video.datasets.locating import MEDIA_SUFFIXES, folded
from lightning_video.datasets.manifests import Row, worded_column
from lightning_video.datasets.tables import JSON_SUFFIXES, TABLE_SUFFIXES
from lightning_video.datasets.text_files import start_of

PARENTS = 3  # parent folders that are searched for manifests and tables
_SEARCHED = 2**26  # bytes of an unread table that are searched for clip names


class Entry(NamedTuple):
    item: Sample | Skipped
    row: Row | None = None  # the manifest row that it comes from


def _lacks_human_caption(item: Sample | Skipped) -> bool:
    return isinstance(item, Uncaptioned) or (isinstance(item, Sample) and bool(item.labelled_by))


def _ambiguity(manifest: Path, rows: Rows) -> str:
    """The reason to skip unlisted clips, if any: a row whose file is missing may be meant for one of them."""
    lost = (row.where for row, item in rows if row.fault or not os.path.exists(item.path))  # noqa: PTH110 (any name)
    return next((f"it is not listed in {manifest.name}, but {row} may mean it; correct that row" for row in lost), "")


class _WholeWalk(Walk):
    """A walk that also yields the files that a manifest leaves out, as if there were no manifest."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Entry] = []  # the rows of the manifests
        self.read: set[Path] = set()

    def marks(self, folder: Folder) -> list[Path]:
        """Ignore cut and crop marks, since a sidecar describes the whole clip."""
        return []

    def rows(self, manifest: Path) -> list[Sample | Skipped]:
        self.entries += [Entry(item, row) for row, item in rows_of(manifest)]
        return []

    def with_manifest(self, folder: Folder, caption: Path | None, manifest: Path, rows: Rows) -> Found:
        self.entries += [Entry(item, row) for row, item in rows]
        listed, ambiguity = {real(item.path) for row, item in rows if not row.fault}, _ambiguity(manifest, rows)
        holders = {path.parent for path in listed}
        for item in self.without_manifest(folder, caption):
            if (path := real(item.path)) in listed or path.parent in listed:
                continue
            if path in holders and (isinstance(item, Sample | Uncaptioned)):  # no frame folder: some are listed
                rest = (file for file in Folder(item.path).media if real(file) not in listed)
                items: list[Sample | Skipped] = [Uncaptioned.of(Sample(file, ""), "") for file in rest]
            else:
                items = [item]
            for each in items:
                if isinstance(each, Uncaptioned):
                    reason = f"it is not listed in {manifest.name}; add it there"
                    each = Skipped(each.path, ambiguity) if ambiguity else Uncaptioned.of(each.sample, reason)
                yield each
        self.read.add(manifest)


def _skip_captioned(rows: list[Entry]) -> Iterator[Entry]:
    """Skip a row without a caption if its clip has one in another column, row or file."""
    folder_at = functools.cache(functools.partial(Folder, training=False))
    captioned = {(item.path, item.cut, item.crop) for item, _ in rows if isinstance(item, Sample)}

    def elsewhere(sample: Sample, row: Row) -> str:
        if column := worded_column(row.record):
            return f"the column '{column}'"
        if (sample.path, sample.cut, sample.crop) in captioned:
            return "another row"
        if sample.cut or sample.crop:  # a sidecar is about the whole clip
            return ""
        try:
            own = folder_at(sample.path.parent).captioned(sample.path)
        except OSError as error:
            raise UserError(f"'{error.filename}' cannot be read ({error.strerror}); correct its permissions") from error
        return "" if _lacks_human_caption(own) else "its sidecar"

    for item, row in rows:
        if isinstance(item, Uncaptioned) and row is not None and (place := elsewhere(item.sample, row)):
            item = Skipped(item.path, f"{row.where} gives no caption, but {place} has one; copy it there")
        yield Entry(item, row)


def _cells(table: Path) -> set[str]:
    text = re.sub(r"\\u([0-9a-f]{4})", lambda escape: chr(int(escape[1], 16)), start_of(table, _SEARCHED))
    return {cell.strip() for cell in re.split(r'[\\/",;|\t\r\n]', folded(text))}


class ExistingCaptions:
    """The clips under `path` with their captions. `entries` has the manifests' rows, and then the other files."""

    def __init__(self, path: Path) -> None:
        others = walked(path, walk := _WholeWalk())
        self._inside = [table for folder in walk.folders for table in folder.tables() if table not in walk.read]
        self._above: list[Path] = []
        self._rows: dict[Path, list[Entry]] = {}  # rows of parent manifests whose captions no model wrote
        self._ambiguities: dict[Path, str] = {}
        if path.is_dir() or path.suffix.lower() in MEDIA_SUFFIXES:
            for parent in path.parents[:PARENTS]:
                if os.access(parent, os.R_OK):
                    self._read_above(Folder(parent), real(path if path.is_dir() else path.parent), others)
        self.entries = [*_skip_captioned(walk.entries), *(entry for item in others for entry in self._completed(item))]

    def _read_above(self, folder: Folder, ours: Path, others: list[Sample | Skipped]) -> None:
        read = set()
        for manifest in folder.manifests():
            try:
                rows = rows_of(manifest)
            except UserError:
                self._above.append(manifest)
                continue
            read.add(manifest)
            listed = [real(item.path) for _, item in rows]
            for path, (row, item) in zip(listed, rows, strict=True):
                if row.caption and not row.labelled_by:
                    self._rows.setdefault(path, []).append(Entry(item, row))
            if any(path.is_relative_to(ours) for path in listed) and (ambiguity := _ambiguity(manifest, rows)):
                self._ambiguities |= dict.fromkeys({real(item.path) for item in others} - set(listed), ambiguity)
        self._above += [table for table in folder.tables() if table not in read]

    def _completed(self, item: Sample | Skipped) -> Iterator[Entry]:
        if _lacks_human_caption(item) and (rows := self._rows.get(real(item.path))):
            yield from rows
        elif isinstance(item, Uncaptioned) and (ambiguity := self._ambiguities.get(real(item.path))):
            yield Entry(Skipped(item.path, ambiguity))
        else:
            yield Entry(item)

    def check_tables(self, clips: list[Path]) -> None:
        """Refuse to go on if a table that was not read may hold the captions of these clips."""
        names = {folded(clip.name) for clip in clips}
        names_and_stems = names | {folded(clip.stem) for clip in clips}
        for number, table in enumerate((*self._inside, *self._above) if clips else ()):
            suffix, inside = table.suffix.lower(), number < len(self._inside)
            if suffix in JSON_SUFFIXES or (not inside and suffix in (*TABLE_SUFFIXES, ".txt")):
                suspect = not _cells(table).isdisjoint(names_and_stems if inside else names)
            else:
                suspect = inside or bool(re.search("caption|metadata", folded(table.stem)))
            if suspect:
                raise UserError(f"{table} may hold captions already, but {UNREAD}, or move it away")
