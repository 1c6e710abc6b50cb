"""Whether a table that was found in a folder, not given, is used, taken for notes or refused."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from lightning_video.core.errors import UserError
from lightning_video.datasets import manifests
from lightning_video.datasets.columns import (
    MARKS,
    caption_column,
    fields_of,
    names_a_split,
    tidy,
)
from lightning_video.datasets.locating import Locator
from lightning_video.datasets.manifests import Row
from lightning_video.datasets.samples import Rows, located, real

log = logging.getLogger(__name__)


def _clips_in(table: Path, rows: list[Row], locator: Locator) -> Iterator[Path]:
    return (real(place) for row in rows if isinstance(place := located(row, table, locator), Path))


def _describes(rows: Iterable[Row]) -> bool:
    """Its words are called a description."""
    return "description" in (caption_column(next((fields_of(row.record) for row in rows if not row.fault), {})) or "")


def _has_splits(rows: Iterable[Row]) -> bool:
    return any(names_a_split(fields_of(row.record)) for row in rows)


def is_notes(table: Path, rows: list[Row], own: dict[Path, str], locator: Locator) -> bool:
    """Whether a table that was found, not given, has nothing to add to the sidecars' captions `own`."""
    if not any(_clips_in(table, rows, locator)):
        return True
    is_aside = _describes(rows) and not manifests.is_declared(table) and not _has_splits(rows)
    return is_aside and all(clip in own for clip in _clips_in(table, rows, locator))


def gives_marks(table: Path, rows: list[Row], locator: Locator) -> bool:
    """A list of frames under any other name may be one of faults."""
    if manifests.has_usual_name(table, marks=True):
        return any(row.fault for row in rows) or any(_clips_in(table, rows, locator))
    return _has_splits(rows) and any(_clips_in(table, rows, locator))


def check_agreement(manifest: Path, rows: Rows, own: dict[Path, str]) -> None:
    """A table that was found, not given, replaces or drops the sidecars' captions only if it is plainly a manifest."""
    if not own:
        return
    captions = [(real(item.path), tidy(row.caption)) for row, item in rows]
    replaced = list(dict.fromkeys(clip for clip, caption in captions if own.get(clip, caption) != caption))
    if not manifests.is_declared(manifest):
        refused = replaced or sorted(own.keys() - {clip for clip, _ in captions})
    else:
        is_marked = any(not fields_of(row.record).keys().isdisjoint({*MARKS, "crop"}) for row, _ in rows)
        refused = replaced if _describes(row for row, _ in rows) and not is_marked else []
    if refused:
        raise UserError(
            f"{manifest} and the caption files beside the clips disagree, as for {refused[0].name}; to use the table, "
            "give it instead of its folder, and to use those files, move it away"
        )
    if replaced:
        log.warning("%s replaces the caption files of %d clips, such as %s.", manifest, len(replaced), replaced[0].name)
