"""A sample's frames as they are trained on: cut, resampled, cropped and resized."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lightning_video.core.batches import ClipFormat
from lightning_video.core.errors import UserError
from lightning_video.datasets.listing import Sample
from lightning_video.datasets.mask_clip import MaskClip
from lightning_video.datasets.survey import READER, stamp
from lightning_video.media.pictures import LazyFrame
from lightning_video.media.video_in import fitted, lazy_frames, resampled

OVERSAMPLING = 2  # a large frame is first shrunk cheaply, to at least this multiple of its final size


def printable(text: object) -> str:
    """Escape whatever is not valid Unicode, as a file name may be."""
    return str(text).encode(errors="backslashreplace").decode()


def name_of(sample: Sample) -> str:
    return printable(sample.path) + (f" (frames {sample.cut[0]} to {sample.cut[1]})" if sample.cut else "")


def short_name_of(sample: Sample) -> str:
    return name_of(sample._replace(path=Path(sample.path.name)))


class FileClip(NamedTuple):
    sample: Sample
    source: int
    content: str  # the file's hash
    stamp: str  # the file's size and times when it was hashed
    start: float  # the time of the cut's first frame
    own_fps: float | None  # None where each frame is used once, whatever the rate
    format: ClipFormat
    chunk_count: int  # the number of consecutive chunks, without `tail`
    length: int  # frames in a chunk
    tail: int = 0  # the first frame of one more chunk, which overlaps the others to reach the clip's end
    skip: int = 0  # frames before the first chunk
    left_out: int = 0  # frames after the last
    spans: tuple[tuple[int, int], ...] = ()  # each chunk's `[first, end)` among the file's own frames
    mask: MaskClip | None = None

    @property
    def name(self) -> str:
        return name_of(self.sample)

    @property
    def short_name(self) -> str:
        return short_name_of(self.sample)

    @property
    def caption(self) -> str:
        return self.sample.caption

    @property
    def key(self) -> str:
        height, width, fps = self.format
        part = self.sample.cut, self.sample.crop, self.chunk_count * self.length
        return repr((READER, self.content, *part, height, width, self.own_fps and fps) + (self.skip,) * bool(self.skip))

    @property
    def pieces(self) -> list[Self]:
        """The clip's cache entries. The tail has its own, so experiments with and without history share the rest."""
        return [self._replace(tail=0), self._replace(tail=0, skip=self.tail, chunk_count=1)][: 1 + bool(self.tail)]

    def captioned(self, caption: str) -> Self:
        return self._replace(sample=self.sample._replace(caption=caption))

    def fitted(self, shown: LazyFrame) -> Tensor:
        (rows, columns), (height, width, _) = shown.size, self.format
        left, right, top, bottom = self.sample.crop or (0, columns, 0, rows)
        pixels = shown.pixels(max(min((bottom - top) // height, (right - left) // width) // OVERSAMPLING, 1))
        down, across = pixels.shape[0] / rows, pixels.shape[1] / columns
        pixels = pixels[round(top * down) : round(bottom * down), round(left * across) : round(right * across)]
        return fitted(pixels, height, width)

    def frames(self, wanted: range) -> Iterator[Tensor]:
        """Yield the `wanted` frames, indexed at the training rate, as `[3, H, W]` in [-1, 1]."""
        path, cut, count = self.sample.path, self.sample.cut, 0
        shown: Iterator[LazyFrame] = lazy_frames(path, lambda note: None, self.start)  # warnings came at the survey
        shown = itertools.islice(shown, cut[1] - cut[0] if cut else None)
        if self.own_fps is not None:
            shown = resampled(((frame.time, frame) for frame in shown), self.format.fps)
        for frame in itertools.islice(shown, wanted.start, wanted.stop, wanted.step):
            count += 1
            yield self.fitted(frame)
        if count < len(wanted) or not path.exists() or stamp(path) != self.stamp:
            raise UserError("it changed while it was being read; run again once it is whole")

    def chunks(self, frames: int) -> Iterator[Tensor]:
        for piece in self.pieces:
            pixels = self.frames(range(piece.skip, piece.skip + piece.chunk_count * self.length))
            while chunk := list(itertools.islice(pixels, self.length)):
                yield torch.stack(chunk, 1)
