"""Splitting rows into validation and training, for data that holds out whole files or marked cuts of them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from lightning_video.core.run_dir import RunDir
from lightning_video.datasets.changes import named
from lightning_video.datasets.columns import Split
from lightning_video.media import limits

PREVIEWED = 4  # the most samples in the previews of a checkpoint that does not name its held-out files

T = TypeVar("T")
Frames = tuple[str, int, int]  # (content hash, first frame, end frame)

log = logging.getLogger(__name__)


def frames_of(file: str, cut: Sequence[int] | None = None) -> Frames:
    return (file, cut[0], cut[1]) if cut else (file, 0, limits.MOST_FRAMES)


class SplitRow(NamedTuple, Generic[T]):
    row: T
    name: str
    frames: Frames
    split: Split | None
    has_truth: bool  # a row without ground truth cannot be scored
    target: str = ""  # a paired file, of which the row uses the same frames

    def frames_used(self) -> list[Frames]:
        return [self.frames, *[(self.target, self.frames[1], self.frames[2])] * bool(self.target)]


def marked(rows: Iterable[SplitRow[T]]) -> list[Frames]:
    """The frames of the rows that are marked for validation and can be scored."""
    return list(dict.fromkeys(row.frames for row in rows if row.split == "validation" and row.has_truth))


def scored_in(
    rows: Iterable[SplitRow[T]], held: Iterable[Frames], pick: Callable[[list[SplitRow[T]]], list[SplitRow[T]]]
) -> list[SplitRow[T]]:
    """The rows to score for the `held` frames: those marked for validation, or else those that `pick` selects."""
    files, scored = defaultdict[str, list[SplitRow[T]]](list), []
    for row in rows:
        files[row.frames[0]] += [row] * row.has_truth
    for frames in held:
        own = [row for row in files[frames[0]] if row.frames == frames]
        if chosen := [row for row in own if row.split == "validation"]:
            scored += chosen
        elif own := files[frames[0]] if frames == frames_of(frames[0]) else own:
            scored += pick(own)
    return scored


def left_to_train(
    rows: Sequence[SplitRow[T]], held: Iterable[Frames], scored: Iterable[SplitRow[T]]
) -> list[SplitRow[T]]:
    """The rows that share no frame with what is held out, or with a row that is marked for validation."""
    excluded = defaultdict[str, set[tuple[int, int]]](set)
    apart = [*scored, *(row for row in rows if row.split == "validation")]
    for file, first, end in (*held, *(frames for row in apart for frames in row.frames_used())):
        excluded[file].add((first, end))

    def is_free(file: str, first: int, end: int) -> bool:
        return not any(first < other[1] and other[0] < end for other in excluded.get(file, ()))

    return [row for row in rows if all(is_free(*frames) for frames in row.frames_used())]


def report_unused(rows: Sequence[SplitRow[T]], used: set[SplitRow[T]]) -> None:
    unused = [row for row in rows if row not in used]
    if names := [row.name for row in unused if row.split != "validation"]:
        log.info("%d more rows are kept out of training, since they have held-out frames: %s", len(names), named(names))
    for has_truth, cause in ((False, "cannot be scored"), (True, "were marked after the run began")):
        if names := [row.name for row in unused if row.split == "validation" and row.has_truth == has_truth]:
            log.warning("%d rows marked validation are not used, since they %s: %s", len(names), cause, named(names))


class Traces(NamedTuple):
    """Evidence about the held-out files of an older checkpoint, which does not record them."""

    previews: dict[str, Any]  # the first few held-out samples, by subject
    saved_at: float | None
    log: bytes

    @classmethod
    def of(cls, previews: dict[str, Any], step: int, run: RunDir | None) -> "Traces":
        if run is None or not (file := run.checkpoint_file(step)).exists():
            return cls(previews, None, b"")
        return cls(previews, file.stat().st_mtime, run.log_file.read_bytes() if run.log_file.exists() else b"")

    def allow_count(self, count: int, first_batch: int) -> bool:
        """Whether the previews agree with `count` held-out samples, of which `first_batch` are in the first batch."""
        return all(min(first_batch, PREVIEWED) <= len(clips) <= count for clips in self.previews.values())

    def allow_files(self, held_out: Iterable[Path], others: Iterable[Path]) -> bool:
        """Whether no held-out file is newer than the checkpoint, or all files are, as in a copy of the data."""

        def is_newer(path: Path) -> bool:
            return self.saved_at is not None and path.stat().st_ctime > self.saved_at

        return not any(map(is_newer, held_out)) or all(map(is_newer, others))
