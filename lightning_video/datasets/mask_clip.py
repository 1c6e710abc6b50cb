"""A clip's mask as it is trained on: with the clip's frames, rotation and crop."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_video.core.errors import UserError, about
from lightning_video.datasets.cache import Cache
from lightning_video.datasets.changes import digest
from lightning_video.datasets.survey import FileInfo, probe, stamp, usual_rate
from lightning_video.media.pictures import LazyFrame
from lightning_video.media.video_in import lazy_frames

if TYPE_CHECKING:
    from lightning_video.datasets.file_clip import FileClip

SHAPE_SLACK = 0.03  # by which a mask's aspect ratio may differ from its clip's
TIME_SLACK = 2  # frames by which a video mask's duration may differ from its clip's


def _first(path: Path) -> LazyFrame:
    return next(lazy_frames(path, lambda note: None))


class MaskClip(NamedTuple):
    clip: "FileClip"
    path: Path
    content: str
    stamp: str
    is_stored: bool  # whether it fits the clip's frames as they are stored, before they are turned or stretched
    frames: tuple[Sequence[int], ...]  # the mask's own frames, for each chunk

    @property
    def name(self) -> str:
        return f"the mask of {self.clip.name}"

    @property
    def caption(self) -> str:
        return ""

    @property
    def key(self) -> str:
        return repr(("mask", self.content, self.clip.key, self.is_stored, digest(self.frames)))

    def _over(self, shown: LazyFrame, mask: LazyFrame, shrink: int) -> np.ndarray:
        """The mask, at the size that the clip's frame has after shrinking."""
        height, width = (math.ceil(side / shrink) for side in shown.size)
        pixels = mask.pixels(max(min(mask.size) // min(height, width), 1))
        pixels = shown.turned(pixels) if self.is_stored else pixels
        return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))

    def chunks(self, frames: int) -> Iterator[Tensor]:
        shown, at = _first(self.clip.sample.path), math.inf
        for indices in self.frames:
            fitted = {}
            for index in dict.fromkeys(indices):
                if index < at:  # chunks may overlap
                    masks = enumerate(lazy_frames(self.path, lambda note: None))
                if index != at:
                    at, mask = next((each for each in masks if each[0] == index), (-1, shown))
                if at < 0 or stamp(self.path) != self.stamp:
                    raise UserError("its mask changed while it was being read; run again once that is whole")
                fitted[index] = self.clip.fitted(shown._replace(pixels=partial(self._over, shown, mask)))
            yield torch.stack([fitted[index] for index in indices], 1)


def _has_shape(mask: FileInfo, height: int, width: int) -> bool:
    return abs(math.log(mask.height * width / (mask.width * height))) < SHAPE_SLACK


def _aligned(mask: FileInfo, clip: FileInfo, are_timed: bool) -> np.ndarray:
    """The mask's frame for each of the clip's: its only one, the one with that number, or the nearest in time."""
    if len(mask.times) in (1, len(clip.times)):
        return np.arange(len(clip.times)).clip(max=len(mask.times) - 1)
    if are_timed and len(clip.times) > 1:
        slack = TIME_SLACK / min(usual_rate(mask.times), usual_rate(clip.times))
        if abs(mask.times[-1] - clip.times[-1]) < slack + 1e-3:
            return np.searchsorted((mask.times[1:] + mask.times[:-1]) / 2 + 1e-6, clip.times)
    raise UserError(
        f"it has {len(mask.times)} frames, and its clip {len(clip.times)}; give it one, as many, or the same duration"
    )


def mask_of(clip: "FileClip", facts: FileInfo, chunks: Sequence[Sequence[int]], cache: Cache) -> MaskClip | None:
    """Fit the sample's mask to a clip, whose `chunks` are these frames of the file that `facts` describes."""
    if (path := clip.sample.mask) is None:
        return None
    state, mask = stamp(path), probe(path, cache)
    with about(f"its mask {path.name} cannot be used"):
        if mask.fault:
            raise UserError(mask.fault)
        is_stored = not _has_shape(mask, facts.height, facts.width)
        if is_stored and not _has_shape(mask, *_first(clip.sample.path).stored):
            raise UserError(
                f"it is {mask.width} wide and {mask.height} high, and its clip {facts.width} by {facts.height}; "
                "give it the clip's shape"
            )
        own = _aligned(mask, facts, are_timed=not (path.is_dir() or clip.sample.path.is_dir()))
    return MaskClip(clip, path, mask.content, state, is_stored, tuple(own[list(each)].tolist() for each in chunks))
