"""Your own footage: a folder of clips with sidecar captions, or a Helios manifest."""

import hashlib
import itertools
import logging
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lightning_video.core.batches import ClipFormat
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, Positive, Whole, described
from lightning_video.core.video_in import fitted, iter_frames, resampled
from lightning_video.data.cache import Clip
from lightning_video.data.clips import ClipData, Item, Splits
from lightning_video.data.listing import Sample, scan

MOST_HELD_OUT = 64  # chunks; each costs time at every validation

log = logging.getLogger(__name__)


class FileClip:
    def __init__(self, sample: Sample, clip_format: ClipFormat) -> None:
        self.sample, self.format, self.caption = sample, clip_format, sample.caption
        self.name = str(sample.path) + (f" (frames {sample.cut[0]} to {sample.cut[1]})" if sample.cut else "")

    @cached_property
    def key(self) -> str:
        with self.sample.path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        return repr((content, self.sample.cut, self.sample.crop, tuple(self.format)))

    def _cropped(self, pixels: np.ndarray) -> np.ndarray:
        if self.sample.crop is None:
            return pixels
        (left, right, top, bottom), (height, width, _) = self.sample.crop, pixels.shape
        if right > width or bottom > height:
            raise UserError(
                f"its crop {list(self.sample.crop)} leaves the {width}x{height} frame; write [x0, x1, y0, y1]"
            )
        return pixels[top:bottom, left:right]

    def chunks(self, frames: int) -> Iterator[Tensor]:
        shown = resampled(itertools.islice(iter_frames(self.sample.path), *self.sample.cut or (None,)), self.format.fps)
        pixels = (fitted(self._cropped(frame), self.format.height, self.format.width) for frame in shown)
        if len(chunk := list(itertools.islice(pixels, frames))) < frames:
            raise UserError(
                f"it is too short: it has {len(chunk)} frames at {self.format.fps:g} fps and needs {frames}"
            )
        while len(chunk) == frames:
            yield torch.stack(chunk, 1)
            chunk = list(itertools.islice(pixels, frames))


def hold_out(items: list[Item], share: float) -> Splits:
    """Hold out the last chunks of clips, one from each in turn, so that none is in a training sample's history.

    Whole clips are held out only where every clip has a single chunk.
    """
    total = sum(len(item.chunks) for item in items)
    wanted = min(max(round(share * total), 1), MOST_HELD_OUT, total - 1) if share else 0
    turn = sorted(range(len(items)), key=lambda index: items[index].clip.key)
    kept = {index: len(items[index].chunks) for index in turn}
    least = 1 if total > len(items) else 0
    validation: list[Item] = []
    while len(validation) < wanted and (spare := [index for index in turn if kept[index] > least]):
        for index in spare[: wanted - len(validation)]:
            kept[index] -= 1
            validation.append(items[index]._replace(chunks=range(kept[index], kept[index] + 1)))
    return Splits([item._replace(chunks=range(kept[i])) for i, item in enumerate(items) if kept[i]], validation)


class VideoFolder(ClipData):
    """Clips are centre-cropped and resized to one size, brought to one frame rate, and encoded on first use.

    Args:
        path: A folder, in which `clip.mp4` has its caption in `clip.txt`, or a Helios manifest.
        size: A side, or (height, width), in pixels.
        fps: The rate to train at. By default, the median rate of the clips.
        validation: The share of chunks that is held out.
    """

    @described
    def __init__(
        self,
        path: Location,
        *,
        size: Count | tuple[Count, Count] = 64,
        fps: Positive | None = None,
        validation: Annotated[float, Field(ge=0, le=0.5)] = 0.1,
        batch_size: Count = 8,
        validation_batch_size: Count = 8,
        workers: Whole = 0,
        cache: Location | None = None,
    ) -> None:
        super().__init__(batch_size, validation_batch_size, workers, cache)
        self.path, self.fps, self.validation = absolute(path), fps, validation
        self.size = (size, size) if isinstance(size, int) else size

    @cached_property
    def samples(self) -> list[Sample]:
        with about("data.path"):
            found = scan(self.path)
            for skipped in found.skipped:
                log.warning("Skipped %s: %s", *skipped)
            if not found.samples:
                raise UserError(f"'{self.path}' has no usable clip; add videos, each with its caption in a .txt file")
        return found.samples

    def check(self) -> ClipFormat:
        usual = statistics.median_low(round(sample.fps, 3) for sample in self.samples)
        return ClipFormat(*self.size, self.fps or usual)

    def split(self, cached: Callable[[Sequence[Clip]], list[Item]]) -> Splits:
        clip_format = self.check()
        items = cached([FileClip(sample, clip_format) for sample in self.samples])
        splits = hold_out(items, self.validation)
        chunks = sum(len(item.chunks) for item in splits.training)
        log.info(
            "%d clips at %dx%d and %g fps: %d chunks to train on, %d held out.",
            *(len(items), clip_format.height, clip_format.width, clip_format.fps, chunks, len(splits.validation)),
        )
        if not splits.validation:
            log.warning("No chunk is held out, so there will be no validation and no samples.")
        return splits
