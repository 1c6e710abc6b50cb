"""Your own pictures: in a folder, or listed in JSONL annotations."""

import functools
import hashlib
import logging
import math
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor
from torch.utils.data import Dataset

from lightning_video.core.batches import ClipFormat
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, Whole, described
from lightning_video.datasets.changes import Line
from lightning_video.datasets.held_files import SplitRow, Traces, frames_of, marked
from lightning_video.datasets.learner import Learner
from lightning_video.datasets.listing import files_under
from lightning_video.datasets.order import item_at
from lightning_video.media.video_in import (
    DEFAULT_FPS,
    IMAGE_SUFFIXES,
    is_clutter,
    iter_frames,
    lazy_frames,
    natural_order,
)
from lightning_video.methods.removal.annotations import SUFFIX, Row, read_annotations, unmarked
from lightning_video.methods.removal.image.crops import randomly_dilated, square_around
from lightning_video.methods.removal.image.data import Still, StillData
from lightning_video.methods.removal.masks import MaskFile
from lightning_video.methods.removal.paste import resized_mask
from lightning_video.methods.removal.random_masks import RandomMasks

MOST_HELD_OUT = 64  # pictures; each costs time at every validation
MAX_SKIPS = 50  # consecutive unusable rows before the run stops
MAX_ATTEMPTS = 50  # attempts to sample a hole that is not empty
GREY = 128
COMPRESSED = (".png", ".jpg", ".jpeg", ".webp")
TAIL = 4096  # bytes

log = logging.getLogger(__name__)


def _is_readable(path: Path) -> bool:
    try:
        return bool(next(lazy_frames(path)))
    except UserError:  # training reports it
        return False


class _Rows(NamedTuple):
    training: list[Row]
    validation: list[Row]
    donors: list[Row]  # foreground rows, whose masks shape the holes of background rows


def _size(path: Path) -> str:
    with suppress(OSError):
        return str(path.stat().st_size)
    return "0"


def _content(path: Path, tail: int | None = None) -> str:
    """The file's size, and a hash of its bytes or of its last ones."""
    size = _size(path)
    with suppress(OSError), path.open("rb") as file:  # training reports it
        file.seek(0 if tail is None else max(int(size) - tail, 0))
        return f"{size} {hashlib.file_digest(file, 'sha256').hexdigest()}"
    return f"{size} unread"


def _fingerprint(path: Path | None) -> str:
    """A cheap fingerprint, for large folders: an edit to a compressed picture changes its size or its end."""
    return "" if path is None else _content(path, TAIL if path.suffix.lower() in COMPRESSED else None)


class _Pictures:
    """Finds pictures by content, hashing only the files whose size matches."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.content, self._sized = functools.cache(_content), dict[str, list[Path]]()
        self._copies: dict[str, list[Path]] = {}
        for path in dict.fromkeys(paths):
            self._sized.setdefault(_size(path), []).append(path)

    def having(self, content: str) -> list[Path]:
        for path in self._sized.pop(content.split()[0], ()):
            self._copies.setdefault(self.content(path), []).append(path)
        return self._copies.get(content, [])


def _listed(path: str | list[str]) -> list[Row]:
    if isinstance(path, list) or not (folder := absolute(path)).is_dir():
        return read_annotations(path, "image")
    if files := [file for file in folder.glob(f"*{SUFFIX}") if not is_clutter(file)]:
        raise UserError(f"'{folder}' holds annotations, which tell pictures from masks; give {files[0]} instead")
    pictures = sorted(
        (file for file in files_under(folder) if file.suffix.lower() in IMAGE_SUFFIXES), key=natural_order
    )
    if not pictures:
        raise UserError(f"'{folder}' holds no picture; give a folder of pictures, or a {SUFFIX} file of annotations")
    return [Row(picture, False, None, None, str(picture)) for picture in pictures]


def _picture(path: Path) -> np.ndarray:
    return next(iter_frames(path))[1]


def _marked(path: Path) -> Tensor:
    if not (mask := next(iter(MaskFile(path)))).any():
        raise UserError(f"{path} reads as empty; paint the area white on black")
    return mask


class ImageFolder(StillData):
    """Pictures are resized to a short side of `size`, given a hole, cut square around it and flipped at random.

    Args:
        path: One or more JSONL files, or a folder of pictures that show only background.
        size: The side of the training pictures.
        data_type: Moebius's rule for a background row's hole. `RemovalDataset_v1_2` takes the row's mask or a random
            one, and dilates it. `RemovalDataset` intersects the two.
        use_rand_mask: False keeps `RemovalDataset` from intersecting a row's mask with a random one.
        use_extra_fg_mask: Intersect half the background holes with an object's mask. By default, if there is one.
        extra_masks_path: A JSONL file whose foreground rows lend such masks, where `path` has none.
        validation: The share of background pictures that is held out, unless rows are marked for validation.
        fps: Must be None, like `cache`. Both exist only because `data=folder` shares its keys with clips.
    """

    @described
    def __init__(
        self,
        path: Location | Annotated[list[Location], Field(min_length=1)],
        *,
        size: Count = 64,
        masks: RandomMasks = RandomMasks(),
        data_type: Literal["RemovalDataset_v1_2", "RemovalDataset"] = "RemovalDataset_v1_2",
        use_rand_mask: bool = True,
        use_extra_fg_mask: bool | None = None,
        extra_masks_path: Location | None = None,
        validation: Annotated[float, Field(ge=0, le=0.5)] = 0.1,
        batch_size: Count = 16,
        validation_batch_size: Count = 16,
        workers: Whole = 0,
        fps: None = None,
        cache: None = None,
    ) -> None:
        super().__init__(batch_size, validation_batch_size, workers)
        self.path, self.size, self.masks, self.validation = path, size, masks, validation
        self.recipe, self.use_rand_mask = data_type == "RemovalDataset_v1_2", use_rand_mask
        self.borrows, self.extra_masks_path = use_extra_fg_mask, extra_masks_path
        self._reported: set[str] = set()
        self._checked: set[Path] = set()
        if self.recipe and not use_rand_mask:
            raise UserError(f"use_rand_mask=false has no effect on {data_type}; set data_type=RemovalDataset")
        if extra_masks_path is not None and use_extra_fg_mask is False:
            raise UserError("extra_masks_path has no effect with use_extra_fg_mask=false; remove one of them")

    def _donors(self, rows: list[Row]) -> list[Row]:
        donors = [row for row in rows if row.foreground]
        if self.extra_masks_path is not None and donors:
            log.warning("data.extra_masks_path is not read, since data.path has foreground rows of its own.")
        elif self.extra_masks_path is not None:
            with about("data.extra_masks_path"):
                donors = [row for row in read_annotations(self.extra_masks_path, "image") if row.foreground]
        if not donors and (self.borrows or self.extra_masks_path):
            raise UserError(
                "data.use_extra_fg_mask: there is no foreground row to borrow a mask from; add some, name a file of "
                "them as data.extra_masks_path, or set it to false"
            )
        return [] if self.borrows is False else donors

    def _choose_held_out(self, rows: list[Row], pictures: _Pictures) -> list[str]:
        """Choose the background pictures to hold out, by content, leaving at least one to train on."""
        sources = list(dict.fromkeys(row.source for row in rows if not row.foreground))
        count = min(max(round(self.validation * len(sources)), 1), MOST_HELD_OUT) if self.validation else 0
        kept, left, chosen = {row.source for row in rows if row.split == "train"}, set(sources), list[str]()
        for source in random.Random(0).sample(sources, len(sources)):
            if len(chosen) < count and source in left and source not in kept and _is_readable(source):
                copies = pictures.having(content := pictures.content(source))
                if kept.isdisjoint(copies) and not left <= set(copies):
                    left.difference_update(copies)
                    chosen.append(content)
        return chosen

    @cached_property
    def rows(self) -> _Rows:
        """Split the rows so that no held-out picture is also trained on, even under another name."""
        with about("data.path"):
            rows = _listed(self.path) if self.heeds_splits else unmarked(_listed(self.path))
            if all(row.foreground for row in rows):
                raise UserError('no row has the prompt "background", so nothing would teach removal; add some')
        pictures, past = _Pictures(row.source for row in rows), self.past or {}
        apart = [row for row in rows if row.split == "validation"]
        if "files" in past or not all(row.foreground for row in apart):
            held = [file for file, *_ in past.get("files", ())]
        else:
            held = self._choose_held_out(rows, pictures)
        contents = (*held, *(pictures.content(row.source) for row in apart))
        known = {path: content for content in contents for path in pictures.having(content)}
        damaged = {row for row in apart if not _is_readable(row.source)}
        placed = [
            SplitRow(r, r.where, frames_of(known.get(r.source, "")), r.split, not r.foreground and r not in damaged)
            for r in rows
        ]
        training, validation = self.divided(
            placed,
            marked(placed) or map(frames_of, held),
            lambda rows: rows[-1:],
            lambda row: (_fingerprint(row.mask), _fingerprint(row.target)),
        )
        if all(row.foreground for row in training):
            raise UserError("data.path: every background row is held out; add some, or give some the split train")
        log.info("%d rows to train on, and %d pictures held out.", len(training), len(validation))
        if not validation:
            log.warning("No picture is held out, so there will be no validation and no samples.")
        return _Rows(training, validation, self._donors(training))

    def is_as_before(self, past: dict[str, Any], traces: Traces) -> bool:
        training, held_out = ([row.source for row in side] for side in self.rows[:2])
        counts = re.search(rb"(\d+) rows to train on, and (\d+) pictures held out", traces.log)
        if counts and [int(count) for count in counts.groups()] != [len(training), len(held_out)]:
            return False
        shown = traces.previews.get("source", ())
        if not (len(shown) if held_out else counts) or not self.fits_previews(len(held_out)):
            return False
        shows_them = all(torch.equal(clip[0], self.validation_sample(n).source) for n, clip in enumerate(shown))
        return shows_them and (len(shown) == len(held_out) or traces.allow_files(held_out, training))

    def inventory(self) -> Iterator[Line]:
        fingerprint = functools.cache(_fingerprint)
        for row in _listed(self.path):
            files = [fingerprint(path) for path in (row.source, row.mask, row.target)]
            yield Line.of(row.source.name, (files, row.foreground, row.split))
        if self.extra_masks_path is not None:
            yield from (Line.of(row.mask.name, fingerprint(row.mask)) for row in self.rows.donors if row.mask)

    def datasets(self, regime: Learner) -> tuple[Dataset[Any], Dataset[Any]]:
        if self.past is not None:  # the rows are from before the run's held-out pictures were known
            vars(self).pop("rows", None)
        return super().datasets(regime)

    def epoch_steps(self, batch: int) -> int:
        return math.ceil(len(self.rows.training) / batch)

    @property
    def has_foreground(self) -> bool:
        return any(row.foreground for row in self.rows.training)

    @property
    def held_out(self) -> int:
        return len(self.rows.validation)

    def check(self) -> ClipFormat:
        with about("data.masks"):
            self.masks.check(self.size, self.size)
        self.training_sample(0, 0, random.Random(0))
        return ClipFormat(self.size, self.size, DEFAULT_FPS)

    def _first_usable(self, rows: Sequence[Row], start: int, use: Callable[[Row], Still]) -> Still:
        for step in range(min(len(rows), MAX_SKIPS)):
            row = rows[(start + step) % len(rows)]
            try:
                return use(row)
            except UserError as error:
                self._report(row, cause := error)
        raise UserError(f"data.path: none of {step + 1} rows in turn can be used. The last is {row.where}: {cause}")

    def _report(self, row: Row, error: UserError) -> None:
        if row.where not in self._reported:
            self._reported.add(row.where)
            log.warning("Skipped %s: %s", row.where, error)

    def training_sample(self, index: int, seed: int, rng: random.Random) -> Still:
        rows = self.rows.training
        return self._first_usable(rows, item_at(index, len(rows), seed), lambda row: self._sample(row, rng))

    def validation_sample(self, index: int) -> Still:
        """Without a `target` there is no object to remove, so the source has a grey hole in its place."""

        def held_out(row: Row) -> Still:
            still = self._sample(row, random.Random(seed_of("held out", index)))
            return still if row.target else still._replace(source=still.source.masked_fill(still.mask[..., None], GREY))

        return self._first_usable([*self.rows.validation], index, held_out)

    def _borrowed(self, height: int, width: int, rng: random.Random) -> Tensor:
        """Another row's object mask. If that cannot be read, the result is empty and the caller samples again."""
        row = rng.choice(self.rows.donors)
        assert row.mask is not None
        try:
            return resized_mask(_marked(row.mask)[None], height, width)[0]
        except UserError as error:
            self._report(row, error)
            return torch.zeros(height, width, dtype=torch.bool)

    def _background_hole(self, row_mask: Tensor | None, height: int, width: int, rng: random.Random) -> Tensor:
        if row_mask is None or (self.recipe and rng.random() < 0.5):
            hole = self.masks.draw(height, width, rng)
            if not self.recipe:
                return hole
        elif not self.recipe and self.use_rand_mask and rng.random() < 0.5:
            hole = row_mask & self.masks.draw(height, width, rng)
        else:
            hole = row_mask
        return hole & self._borrowed(height, width, rng) if self.rows.donors and rng.random() < 0.5 else hole

    def _sample(self, row: Row, rng: random.Random) -> Still:
        pictures = [_picture(path) for path in (row.source, row.target) if path]
        (rows, columns, _), row_mask = pictures[0].shape, None
        if pictures[-1].shape != pictures[0].shape:
            size = "x".join(map(str, pictures[-1].shape[1::-1]))
            raise UserError(f"{row.target} is {size}, but {row.source} is {columns}x{rows}; give them one size")
        height, width = (round(side * self.size / min(rows, columns)) for side in (rows, columns))
        if row.mask is not None:
            MaskFile(row.mask).check_fit(rows, columns, 1, row.source)
            row_mask = resized_mask(_marked(row.mask)[None], height, width)[0]
            if (row.foreground or row.target) and row.mask not in self._checked:  # a background mask may fill the frame
                self._checked.add(row.mask)
                MaskFile(row.mask).check(report=False)
        method = Image.Resampling.LANCZOS if self.recipe else Image.Resampling.BILINEAR
        resized = [torch.from_numpy(np.array(Image.fromarray(p).resize((width, height), method))) for p in pictures]
        for _ in range(MAX_ATTEMPTS):
            if row_mask is not None and (row.foreground or row.target is not None):
                hole = row_mask
            else:
                hole = self._background_hole(row_mask, height, width, rng)
            hole = randomly_dilated(hole, rng) if self.recipe else hole
            if hole[square := square_around(hole, rng)].any():
                axes = [1] * (rng.random() < 0.5)
                source, target, mask = (x[square].flip(axes) for x in (resized[0], resized[-1], hole))
                return Still(source, target, mask, row.foreground)
        raise UserError(f"no square cut of {row.source} meets its mask; crop the picture around the mask")
