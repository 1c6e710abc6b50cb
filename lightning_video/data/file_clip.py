"""A sample's frames as they are trained on: cut, resampled, cropped and resized."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_video.core.batches import ClipFormat
from lightning_video.core.errors import UserError
from lightning_video.core.pictures import Shown
from lightning_video.core.video_in import fitted, resampled, shown_frames
from lightning_video.data.listing import Sample
from lightning_video.data.survey import READER, stamp

OVERSAMPLING = 2  # a large frame is first shrunk cheaply, to no less than so many times the size that it ends at


def printable(text: object) -> str:
    """A file's name need not be valid Unicode."""
    return str(text).encode(errors="backslashreplace").decode()


def name_of(sample: Sample) -> str:
    return printable(sample.path) + (f" (frames {sample.cut[0]} to {sample.cut[1]})" if sample.cut else "")


class FileClip(NamedTuple):
    sample: Sample
    source: int
    content: str  # the file's hash
    stamp: str  # its state when that was taken
    start: float  # the time of the cut's first frame
    own_fps: float | None  # None where each frame is used once, whatever the rate
    format: ClipFormat
    chunk_count: int
    length: int  # frames in a chunk

    @property
    def name(self) -> str:
        return name_of(self.sample)

    @property
    def caption(self) -> str:
        return self.sample.caption

    @property
    def key(self) -> str:
        height, width, fps = self.format
        part = self.sample.cut, self.sample.crop, self.chunk_count * self.length
        return repr((READER, self.content, *part, height, width, self.own_fps and fps))

    def _fitted(self, shown: Shown) -> Tensor:
        (rows, columns), (height, width, _) = shown.size, self.format
        left, right, top, bottom = self.sample.crop or (0, columns, 0, rows)
        pixels = shown.pixels(max(min((bottom - top) // height, (right - left) // width) // OVERSAMPLING, 1))
        down, across = pixels.shape[0] / rows, pixels.shape[1] / columns
        pixels = pixels[round(top * down) : round(bottom * down), round(left * across) : round(right * across)]
        return fitted(pixels, height, width)

    def frames(self, wanted: range) -> Iterator[Tensor]:
        """`[3, H, W]` in [-1, 1], numbered at the rate of training."""
        path, cut, count = self.sample.path, self.sample.cut, 0
        shown: Iterator[Shown] = shown_frames(path, lambda note: None, self.start)  # the survey has reported them
        shown = itertools.islice(shown, cut[1] - cut[0] if cut else None)
        if self.own_fps is not None:
            shown = resampled(((frame.time, frame) for frame in shown), self.format.fps)
        for frame in itertools.islice(shown, wanted.start, wanted.stop, wanted.step):
            count += 1
            yield self._fitted(frame)
        if count < len(wanted) or not path.exists() or stamp(path) != self.stamp:
            raise UserError("it changed while it was being read; run again once it is whole")

    def chunks(self, frames: int) -> Iterator[Tensor]:
        pixels = self.frames(range(self.chunk_count * self.length))
        while chunk := list(itertools.islice(pixels, self.length)):
            yield torch.stack(chunk, 1)
