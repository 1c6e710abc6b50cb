"""For data that holds out files, or marked cuts of them: which rows are scored, and which are left to train on."""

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
Frames = tuple[str, int, int]  # a file by its content, and `[first, end)` in it

log = logging.getLogger(__name__)


def frames_of(file: str, cut: Sequence[int] | None = None) -> Frames:
    return (file, cut[0], cut[1]) if cut else (file, 0, limits.MOST_FRAMES)


class Placed(NamedTuple, Generic[T]):
    row: T
    name: str
    frames: Frames
    split: Split | None
    has_truth: bool  # without which it cannot be scored
    target: str = ""  # a second file, of which it takes the same frames

    def shown(self) -> list[Frames]:
        return [self.frames, *[(self.target, self.frames[1], self.frames[2])] * bool(self.target)]


def marked(rows: Iterable[Placed[T]]) -> list[Frames]:
    """Those that are marked for validation, and can be scored."""
    return list(dict.fromkeys(row.frames for row in rows if row.split == "validation" and row.has_truth))


def scored_in(
    rows: Iterable[Placed[T]], held: Iterable[Frames], pick: Callable[[list[Placed[T]]], list[Placed[T]]]
) -> list[Placed[T]]:
    """Every marked row of the held-out frames. Of rows that are not marked, those that `pick` takes."""
    files, scored = defaultdict[str, list[Placed[T]]](list), []
    for row in rows:
        files[row.frames[0]] += [row] * row.has_truth
    for frames in held:
        own = [row for row in files[frames[0]] if row.frames == frames]
        if chosen := [row for row in own if row.split == "validation"]:
            scored += chosen
        elif own := files[frames[0]] if frames == frames_of(frames[0]) else own:
            scored += pick(own)
    return scored


def left_to_train(rows: Sequence[Placed[T]], held: Iterable[Frames], scored: Iterable[Placed[T]]) -> list[Placed[T]]:
    """The rows that share no frame with what is held out, or with a row that is marked for validation."""
    barred = defaultdict[str, set[tuple[int, int]]](set)
    apart = [*scored, *(row for row in rows if row.split == "validation")]
    for file, first, end in (*held, *(frames for row in apart for frames in row.shown())):
        barred[file].add((first, end))

    def is_free(file: str, first: int, end: int) -> bool:
        return not any(first < other[1] and other[0] < end for other in barred.get(file, ()))

    return [row for row in rows if all(is_free(*frames) for frames in row.shown())]


def report_unused(rows: Sequence[Placed[T]], used: set[Placed[T]]) -> None:
    unused = [row for row in rows if row not in used]
    if names := [row.name for row in unused if row.split != "validation"]:
        log.info("%d more rows are kept out of training, since they have held-out frames: %s", len(names), named(names))
    for has_truth, cause in ((False, "cannot be scored"), (True, "were marked after the run began")):
        if names := [row.name for row in unused if row.split == "validation" and row.has_truth == has_truth]:
            log.warning("%d rows marked validation are not used, since they %s: %s", len(names), cause, named(names))


class Traces(NamedTuple):
    """What a checkpoint that does not name its held-out files still tells about them."""

    previews: dict[str, Any]  # the first few held-out samples, by subject
    saved_at: float | None
    log: bytes

    @classmethod
    def of(cls, previews: dict[str, Any], step: int, run: RunDir | None) -> "Traces":
        if run is None or not (file := run.checkpoint_file(step)).exists():
            return cls(previews, None, b"")
        return cls(previews, file.stat().st_mtime, run.log_file.read_bytes() if run.log_file.exists() else b"")

    def allow_count(self, count: int, first_batch: int) -> bool:
        """Of held-out samples, of which `first_batch` would be in the batch that is previewed."""
        return all(min(first_batch, PREVIEWED) <= len(clips) <= count for clips in self.previews.values())

    def allow_files(self, held_out: Iterable[Path], others: Iterable[Path]) -> bool:
        """No held-out file is newer than the checkpoint, unless all files are, as in a copy of the data."""

        def is_newer(path: Path) -> bool:
            return self.saved_at is not None and path.stat().st_ctime > self.saved_at

        return not any(map(is_newer, held_out)) or all(map(is_newer, others))
