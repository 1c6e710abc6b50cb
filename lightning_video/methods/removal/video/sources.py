"""Clips for video removal: synthetic scenes, and your own."""

import hashlib
import itertools
import logging
import statistics
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from lightning_video.core.batches import ClipFormat
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, Positive, Probability, Whole, described
from lightning_video.datasets.changes import Line
from lightning_video.datasets.held_files import SplitRow, Traces, frames_of, left_to_train, marked, scored_in
from lightning_video.datasets.listing import files_under
from lightning_video.datasets.survey import content_of, hash_of
from lightning_video.media.pictures import DEFAULT_FPS
from lightning_video.media.video_in import VIDEO_SUFFIXES, frame_rate, iter_frames, natural_order, resampled
from lightning_video.media.video_out import to_frames
from lightning_video.methods.removal.annotations import Row, read_annotations, unmarked
from lightning_video.methods.removal.masks import MaskFile
from lightning_video.methods.removal.video import scenes
from lightning_video.methods.removal.video.data import Footage, MaskedClipData, Shot
from lightning_video.methods.removal.video.holes import MovingMasks

MOST_HELD_OUT = 32  # clips; each costs time at every validation

log = logging.getLogger(__name__)


class Scene(NamedTuple):
    split: str
    number: int
    length: int  # in chunks
    kind: str = "paired"
    world: scenes.World = "waves"

    @property
    def name(self) -> str:
        return f"{self.split} scene {self.number}"

    @property
    def key(self) -> str:
        discs = (scenes.DISC, scenes.CORE, scenes.SOFTNESS, scenes.LIDS) * (self.world == "discs")
        return repr(("scene", *self[:4], scenes.WAVES, scenes.RADII, *discs))

    def shots(self, frames: int) -> Iterator[Shot]:
        source, target, mask = scenes.scene(self.split, self.number, frames * self.length, self.world)
        if self.kind != "paired":
            source = target = source if self.kind == "foreground" else target
        for parts in zip(*(each.split(frames) for each in (to_frames(source), to_frames(target), mask)), strict=True):
            yield Shot(parts[0], parts[1], None if self.kind == "background" else parts[2])


class MaskedScenes(MaskedClipData):
    """64x64 clips of an object in front of a drifting, textured background, with exact pairs and masks.

    Args:
        world: In `waves` the object crosses the background. In `discs` it hides the core of a disc in every frame, so
            that the fill can be inferred, but neither interpolated nor copied.
        clips: Training clips.
        chunks: The length of every clip.
        validation_clips: Held-out clips, all of them pairs.
        background: The share of training clips that have no object, and get `masks` as their holes.
        foreground: The share that teach drawing the object, which guidance needs.
    """

    @described
    def __init__(
        self,
        *,
        world: scenes.World = "waves",
        clips: Count = 600,
        chunks: Count = 2,
        validation_clips: Count = 48,
        background: Probability = 0.25,
        foreground: Probability = 0.0,
        masks: MovingMasks = MovingMasks(),
        batch_size: Count = 16,
        validation_batch_size: Count = 16,
        workers: Whole = 0,
        cache: Location | None = None,
    ) -> None:
        super().__init__(masks, 1, batch_size, validation_batch_size, workers, cache)
        if background + foreground > 1:
            raise UserError(f"background={background} and foreground={foreground} add up to over 1; lower them")
        kinds = ["background"] * round(background * clips) + ["foreground"] * round(foreground * clips)
        kinds = (kinds + ["paired"] * clips)[:clips]
        self.training = [Scene("training", number, chunks, kind, world) for number, kind in enumerate(kinds)]
        self.validation = [Scene("validation", number, chunks, "paired", world) for number in range(validation_clips)]

    def check(self) -> ClipFormat:
        with about("data.masks.shapes"):
            self.masks.shapes.check(scenes.SIZE, scenes.SIZE)
        return ClipFormat(scenes.SIZE, scenes.SIZE, scenes.FPS)

    def footage(self) -> Sequence[Footage]:
        return self.training

    def split(self, frames: int) -> tuple[Sequence[Footage], Sequence[Footage]]:
        return self.training, self.validation


def _measured(path: Path) -> tuple[int, int, int]:
    """Height, width and frames."""
    sizes = [pixels.shape[:2] for _, pixels in iter_frames(path)]
    return sizes[0][0], sizes[0][1], len(sizes)


class RowClip:
    """A clip, its target and its masks get the same frame sampling and the same centre crop."""

    def __init__(self, row: Row, clip_format: ClipFormat) -> None:
        self.row, self.format, self.name = row, clip_format, row.where
        self.kind = "paired" if row.target else "foreground" if row.foreground else "background"

    @cached_property
    def key(self) -> str:
        try:
            paths = self.row.source, self.row.mask, self.row.target
            contents = [hash_of(path) if path else hashlib.sha256().hexdigest() for path in paths]
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read ({error.strerror}); replace or remove it") from error
        return repr((contents, self.kind, tuple(self.format), *(self.row.cut or ())))

    @cached_property
    def _masks(self) -> MaskFile | None:
        """The row's masks, after checking that they and any target match the source."""
        source, mask, target = self.row.source, self.row.mask, self.row.target
        if mask is None:
            return None
        masks, source_size = MaskFile(mask), _measured(source)
        if target is not None and (target_size := _measured(target)) != source_size:
            sizes = [f"{frames} frames of {width}x{height}" for height, width, frames in (target_size, source_size)]
            raise UserError(f"{target} has {sizes[0]}, but {source} has {sizes[1]}; give a pair that matches")
        masks.check_fit(*source_size, source)
        if not masks.check(report=False).any():
            raise UserError(f"{mask} marks no hole; paint one white, or remove the mask from the row")
        return masks

    def _frames(self) -> Iterator[tuple[float, Any]]:
        targets, masks = self.row.target and iter_frames(self.row.target), None
        for time, pixels in iter_frames(self.row.source):
            rows, columns, _ = pixels.shape
            masks = masks or (self._masks and self._masks.fitted(rows, columns))
            height, width, _ = self.format
            tall, wide = max(min(rows, columns * height // width), 1), max(min(columns, rows * width // height), 1)
            top, left = (rows - tall) // 2, (columns - wide) // 2
            layers = [pixels, next(targets)[1] if targets else pixels, *([next(masks)] if masks else [])]
            yield time, [torch.as_tensor(layer)[top : top + tall, left : left + wide] for layer in layers]

    def is_usable(self, frames: int) -> bool:
        try:
            next(self.shots(frames))
        except UserError:  # it is reported when it is encoded
            return False
        return True

    def shots(self, frames: int) -> Iterator[Shot]:
        own = itertools.islice(self._frames(), *self.row.cut or (None,))
        shown: Iterator[Any] = resampled(own, DEFAULT_FPS if self.row.source.is_dir() else self.format.fps)
        if len(run := list(itertools.islice(shown, frames))) < frames:
            found = f"{len(run)} frames at {self.format.fps:g} fps" + f" in its cut {self.row.cut}" * bool(self.row.cut)
            raise UserError(f"it is too short: {found}, of the {frames} needed")
        while len(run) == frames:
            layers: list[Tensor] = [torch.stack(layer) for layer in zip(*run, strict=True)]
            yield Shot(layers[0], layers[1], layers[2] if len(layers) > 2 else None)
            run = list(itertools.islice(shown, frames))


def _plain_rows(folder: Path) -> list[Row]:
    """A background row for each video under a folder."""
    clips = [path for path in files_under(folder) if path.suffix.lower() in VIDEO_SUFFIXES]
    if not clips:
        raise UserError(f"'{folder}' holds no video; add some, or give a .jsonl file of annotations")
    return [Row(path, False, None, None, str(path)) for path in sorted(clips, key=natural_order)]


class MaskedVideos(MaskedClipData):
    """Clips are centre-cropped and resized to one size, brought to one frame rate, and encoded on first use.

    Args:
        path: One or more JSONL files of annotations, or a folder of videos, which all get random holes.
        size: A side, or (height, width), in pixels.
        fps: The rate to train at. By default, the median rate of the clips.
        validation: The share of clips that is held out, unless rows are marked for validation.
        masks: The holes of background rows.
        versions: How many sets of holes each clip gets. Each is encoded and cached.
    """

    @described
    def __init__(
        self,
        path: Location | Annotated[tuple[Location, ...], Field(min_length=1)],
        *,
        size: Count | tuple[Count, Count] = 64,
        fps: Positive | None = None,
        validation: Annotated[float, Field(ge=0, le=0.5)] = 0.1,
        masks: MovingMasks = MovingMasks(),
        versions: Count = 4,
        batch_size: Count = 8,
        validation_batch_size: Count = 8,
        workers: Whole = 0,
        cache: Location | None = None,
    ) -> None:
        super().__init__(masks, versions, batch_size, validation_batch_size, workers, cache)
        self.paths = [absolute(each) for each in ([path] if isinstance(path, str) else path)]
        self.size, self.fps, self.validation = (size, size) if isinstance(size, int) else size, fps, validation

    @cached_property
    def _rows(self) -> tuple[list[Row], float]:
        """The readable rows, and their median frame rate."""
        rows, rates = [], list[float]()
        with about("data.path"):
            is_folder = len(self.paths) == 1 and self.paths[0].is_dir()
            for row in _plain_rows(self.paths[0]) if is_folder else read_annotations(self.paths, "video"):
                try:
                    rates += [round(frame_rate(row.source), 3)] * row.source.is_file()  # a frame folder has no rate
                    rows.append(row)
                except UserError as error:
                    log.warning("Skipped %s: %s", row.where, error)
            if not rows:
                raise UserError("no clip can be read; see the reasons above")
        return rows, statistics.median_low(rates or [DEFAULT_FPS])

    @cached_property
    def _contents(self) -> dict[Path | None, str]:
        paths = {path for row in self._rows[0] for path in (row.source, row.mask, row.target)}
        return {path: "" if path is None else content_of(path, None) for path in paths}

    def rate(self) -> float:
        return self.fps or (self.past or {}).get("fps") or self._rows[1]

    def _identity(self, row: Row) -> object:
        return [self._contents[path] for path in (row.source, row.mask, row.target)], row.foreground, row.cut

    def inventory(self) -> Iterator[Line]:
        return (Line.of(row.source.name, (self._identity(row), row.split)) for row in self._rows[0])

    def check(self) -> ClipFormat:
        with about("data.masks.shapes"):
            self.masks.shapes.check(*self.size)
        return ClipFormat(*self.size, self.rate())

    def footage(self) -> list[RowClip]:
        return [RowClip(row, ClipFormat(*self.size, self.rate())) for row in self._rows[0]]

    def split(self, frames: int) -> tuple[Sequence[Footage], Sequence[Footage]]:
        """Hold out the marked rows, or else whole videos, pairs first. Foreground rows have no ground truth."""
        content, clip_format = self._contents, ClipFormat(*self.size, self.rate())
        rows = [
            SplitRow(r, r.where, frames_of(content[r.source], r.cut), r.split, not r.foreground, content[r.target])
            for r in (self._rows[0] if self.heeds_splits else unmarked(self._rows[0]))
        ]

        def ranked(some: Iterable[SplitRow[Row]]) -> list[SplitRow[Row]]:
            return sorted(some, key=lambda each: (not each.row.target, seed_of(each.row.source.name)))

        def best(own: list[SplitRow[Row]]) -> list[SplitRow[Row]]:
            return ranked(own)[:1]

        if not (chosen := marked(rows)) and self.validation:
            videos = dict[str, Row]()
            for each in ranked(each for each in rows if each.has_truth):
                videos.setdefault(each.frames[0], each.row)
            wanted = min(max(round(self.validation * len(videos)), 1), MOST_HELD_OUT)
            kept = {each.frames[0] for each in rows if each.split == "train"}
            free = (file for file in videos if file not in kept)
            usable = (frames_of(file) for file in free if RowClip(videos[file], clip_format).is_usable(frames))
            chosen = list(itertools.islice(usable, wanted + (not kept)))
            chosen = chosen if kept else chosen[:-1]  # leave at least one to train on
            chosen = chosen if left_to_train(rows, chosen, scored_in(rows, chosen, best)) else []
        self._sides = training, held_out = self.divided(rows, chosen, best, self._identity)
        if not training:
            raise UserError("data.path: every video is held out; add some to train on, or give some the split train")
        return [RowClip(row, clip_format) for row in training], [RowClip(row, clip_format) for row in held_out]

    def is_as_before(self, past: dict[str, Any], traces: Traces) -> bool:
        training, held_out = ([row.source for row in side] for side in self._sides)
        trains_alike = past.get("clips") == self.state_dict()["clips"]
        return trains_alike and self.fits_previews(len(held_out)) and traces.allow_files(held_out, training)
