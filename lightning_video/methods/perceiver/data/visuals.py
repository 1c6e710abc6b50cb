"""Reading frames of pictures and clips on disk by index."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_video.core.errors import UserError, about
from lightning_video.datasets.cache import Cache
from lightning_video.datasets.file_clip import OVERSAMPLING, printable
from lightning_video.datasets.listing import Sample
from lightning_video.datasets.survey import cropped_size, probe, usual_rate
from lightning_video.media.pictures import LazyFrame
from lightning_video.media.video_in import DEFAULT_FPS, lazy_frames
from lightning_video.methods.perceiver.views import spaced_frames, squares, with_short_side

MAX_WINDOWS = 16  # the most windows of a clip that are captioned


class OnDisk(NamedTuple):
    """A clip or picture on disk. It is decoded whole once to count its frames, and the count is cached."""

    sample: Sample
    cache: Cache | None = None

    def _times(self) -> Sequence[float]:
        facts = probe(self.sample.path, self.cache)
        times: list[float] = facts.times[slice(*self.sample.cut or (None,))].tolist()
        if not times:
            raise UserError(f"{printable(self.sample.path)}: {facts.fault or 'its cut holds no frame; correct it'}")
        with about(printable(self.sample.path)):
            cropped_size(self.sample, facts.height, facts.width)
        return times

    def span(self) -> tuple[int, float]:
        times = self._times()
        return len(times), usual_rate(np.array(times)) if len(times) > 1 else DEFAULT_FPS

    def _pixels(self, shown: LazyFrame, side: int) -> Tensor:
        rows, columns = shown.size
        left, right, top, bottom = self.sample.crop or (0, columns, 0, rows)
        pixels = shown.pixels(max(min(bottom - top, right - left) // side // OVERSAMPLING, 1))
        down, across = pixels.shape[0] / rows, pixels.shape[1] / columns
        pixels = pixels[round(top * down) : round(bottom * down), round(left * across) : round(right * across)]
        return with_short_side(torch.from_numpy(pixels).permute(2, 0, 1) / 127.5 - 1, side)

    def frames(self, numbers: Sequence[int], side: int) -> Tensor:
        first, wanted = min(numbers), set(numbers)
        start = self._times()[first] if first or self.sample.cut else 0.0
        try:
            shown = enumerate(
                itertools.islice(lazy_frames(self.sample.path, lambda note: None, start), max(numbers) - first + 1),
                first,
            )
            found = {number: self._pixels(frame, side) for number, frame in shown if number in wanted}
        except OSError as error:
            raise UserError(f"{printable(self.sample.path)} cannot be read ({error.strerror}); restore it") from error
        if len(found) < len(wanted):
            raise UserError(
                f"{printable(self.sample.path)} changed while it was being read; run again once it is whole"
            )
        return torch.stack([found[number] for number in numbers], 1)


def windows_of(sample: Sample, size: int, frames: int, window: int | None) -> Tensor:
    """A clip's windows as `[N, 3, T, size, size]`. A long clip gives an evenly spread subset."""
    clip = OnDisk(sample, Cache(None))
    windows = spaced_frames(clip.span()[0], frames, window)
    windows = windows[:: math.ceil(len(windows) / MAX_WINDOWS)]
    pixels = squares(clip.frames([number for each in windows for number in each], size), size)[0]
    return pixels.unflatten(1, (len(windows), -1)).transpose(0, 1)
