"""Deciding whether a table that was found in a folder, not named by the user, is used, ignored or refused."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from lightning_video.core.errors import UserError
from lightning_video.datasets import manifests
from lightning_video.datasets.columns import MARKS, caption_column, fields_of, names_a_split, tidy
from lightning_video.datasets.locating import Locator
from lightning_video.datasets.manifests import Row
from lightning_video.datasets.samples import Rows, located, real

log = logging.getLogger(__name__)


def _clips_in(table: Path, rows: list[Row], locator: Locator) -> Iterator[Path]:
    return (real(place) for row in rows if isinstance(place := located(row, table, locator), Path))


def _has_descriptions(rows: Iterable[Row]) -> bool:
    """Whether the table's caption column is named "description"."""
    return "description" in (caption_column(next((fields_of(row.record) for row in rows if not row.fault), {})) or "")


def _has_splits(rows: Iterable[Row]) -> bool:
    return any(names_a_split(fields_of(row.record)) for row in rows)


def is_notes(table: Path, rows: list[Row], sidecars: dict[Path, str], locator: Locator) -> bool:
    """Whether a found table adds nothing to the captions of the `sidecars`."""
    if not any(_clips_in(table, rows, locator)):
        return True
    is_aside = _has_descriptions(rows) and not manifests.is_declared(table) and not _has_splits(rows)
    return is_aside and all(clip in sidecars for clip in _clips_in(table, rows, locator))


def gives_marks(table: Path, rows: list[Row], locator: Locator) -> bool:
    """Whether a table of splits or cuts applies. Under an unusual name, a list of frames may be a list of defects."""
    if manifests.has_usual_name(table, marks=True):
        return any(row.fault for row in rows) or any(_clips_in(table, rows, locator))
    return _has_splits(rows) and any(_clips_in(table, rows, locator))


def check_agreement(manifest: Path, rows: Rows, sidecars: dict[Path, str]) -> None:
    """Refuse a found table that would replace or drop sidecar captions, unless it is clearly a manifest."""
    if not sidecars:
        return
    captions = [(real(item.path), tidy(row.caption)) for row, item in rows]
    replaced = list(dict.fromkeys(clip for clip, caption in captions if sidecars.get(clip, caption) != caption))
    if not manifests.is_declared(manifest):
        refused = replaced or sorted(sidecars.keys() - {clip for clip, _ in captions})
    else:
        is_marked = any(not fields_of(row.record).keys().isdisjoint({*MARKS, "crop"}) for row, _ in rows)
        refused = replaced if _has_descriptions(row for row, _ in rows) and not is_marked else []
    if refused:
        raise UserError(
            f"{manifest} and the caption files beside the clips disagree, as for {refused[0].name}; to use the table, "
            "give it instead of its folder, and to use those files, move it away"
        )
    if replaced:
        log.warning("%s replaces the caption files of %d clips, such as %s.", manifest, len(replaced), replaced[0].name)
