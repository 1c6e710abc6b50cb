"""Clips that come from Python: a list, or a dataset of your own."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from lightning_video.core.batches import ClipFormat
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Location, Positive, Whole, described
from lightning_video.datasets.cache import Clip
from lightning_video.datasets.changes import Line
from lightning_video.datasets.clips import ClipData, Item, Span, Splits
from lightning_video.datasets.ranks import progress
from lightning_video.datasets.run_split import Share, run_split
from lightning_video.media.video_in import DEFAULT_FPS, Video, fitted

log = logging.getLogger(__name__)


def _read(dataset: Any, index: int, fps: float | None = None) -> tuple[Tensor, str]:
    item, wanted = dataset[index], "give (frames, caption), with uint8 frames [T, H, W, 3]"
    if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], str)):
        raise UserError(f"data: item {index} is not a pair that ends with a caption; {wanted}")
    if fps and isinstance(item[0], Video) and len(item[0].times) > 1 and abs(item[0].fps / fps - 1) > 0.05:
        raise UserError(f"data: item {index} is at {item[0].fps:.4g} fps, not {fps:g}; set fps, or use VideoFolder")
    frames = item[0].frames if isinstance(item[0], Video) else item[0]
    frames = torch.from_numpy(frames.copy()) if isinstance(frames, np.ndarray) else frames
    if not isinstance(frames, Tensor):
        raise UserError(f"data: item {index} has a {type(frames).__name__} for its frames; {wanted}")
    if frames.dtype != torch.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.numel():
        raise UserError(f"data: item {index} has {frames.dtype} frames {list(frames.shape)}; {wanted}")
    return frames.cpu().contiguous(), item[1]


def _digest(frames: Tensor) -> str:
    return f"{list(frames.shape)} {hashlib.sha256(frames.numpy().data).hexdigest()}"


class GivenClip(NamedTuple):
    dataset: Any
    number: int
    caption: str
    digest: str
    size: tuple[int, int]
    length: int
    tail: int = 0  # the first frame of one more chunk, which overlaps the others to reach the clip's end
    skip: int = 0  # frames before the first chunk

    @property
    def name(self) -> str:
        return f"item {self.number}"

    @property
    def key(self) -> str:
        return repr(("given", self.digest, self.size) + (self.skip,) * bool(self.skip))

    @property
    def pieces(self) -> list[Self]:
        return [self._replace(tail=0), self._replace(tail=0, skip=self.tail)][: 1 + bool(self.tail)]

    def captioned(self, caption: str) -> Self:
        return self._replace(caption=caption)

    def starts(self, frames: int) -> list[int]:
        return [*range(self.skip, self.length - frames + 1, frames)] + [self.tail] * bool(self.tail)

    def chunks(self, frames: int) -> Iterator[Tensor]:
        clip = _read(self.dataset, self.number)[0]
        if _digest(clip) != self.digest:
            raise UserError("it changes from one reading to the next; turn the dataset's random transforms off")
        if len(clip) < frames:
            raise UserError(f"it has {len(clip)} frames, and a chunk needs {frames}")
        for start in self.starts(frames):
            yield torch.stack([fitted(frame.numpy(), *self.size) for frame in clip[start : start + frames]], 1)


class Clips(ClipData):
    """Clips from Python. A run records them by name only, so pass them again to resume it.

    Args:
        dataset: A list or map-style dataset of `(frames, caption)`, with uint8 frames `[T, H, W, 3]`. Each clip is
            encoded once, so an item must be the same at every reading.
        size: A side or (height, width), which frames are scaled and cropped to. By default, that of the first clip.
        fps: The rate of the frames.
        validation: The share of chunks that is held out. By default 0.1, but a fine-tune keeps a small set whole.
    """

    @described
    def __init__(
        self,
        dataset: Any,
        *,
        size: Count | tuple[Count, Count] | None = None,
        fps: Positive = DEFAULT_FPS,
        validation: Share | None = None,
        batch_size: Count = 8,
        validation_batch_size: Count = 8,
        workers: Whole = 0,
        cache: Location | None = None,
    ) -> None:
        super().__init__(batch_size, validation_batch_size, workers, cache)
        self.dataset, self.size, self.fps, self.share = dataset, size, fps, validation

    def recorded(self) -> dict[str, Any]:
        name = self.dataset if isinstance(self.dataset, str) else type(self.dataset).__name__
        return self.arguments | {"dataset": name}

    @cached_property
    def _format(self) -> ClipFormat:
        if isinstance(self.dataset, str):
            raise UserError(
                f"data: '{self.dataset}' is only a name. For a folder use VideoFolder; to resume a run on clips from "
                "Python, pass them again, as in lv.fit(data=Clips(...), resume=...)"
            )
        if not (hasattr(self.dataset, "__len__") and hasattr(self.dataset, "__getitem__") and len(self.dataset)):
            raise UserError("data: the dataset is empty or has no length; give a list of (frames, caption)")
        height, width = _read(self.dataset, 0)[0].shape[1:3]
        size = (self.size, self.size) if isinstance(self.size, int) else self.size or (height, width)
        return ClipFormat(*size, self.fps)

    def check(self) -> ClipFormat:
        return self._format

    @cached_property
    def _clips(self) -> list[GivenClip]:
        clips = []
        for index in progress(range(len(self.dataset)), "Reading clips"):
            frames, caption = _read(self.dataset, index, self.fps)
            clips.append(GivenClip(self.dataset, index, caption, _digest(frames), self._format[:2], len(frames)))
        return clips

    def inventory(self) -> Iterator[Line]:
        return (Line.of(clip.name, clip.digest, clip.caption) for clip in self._clips)

    def split(self, cached: Callable[[Sequence[Clip]], list[Item]]) -> Splits:
        vars(self).pop("_clips", None)  # the dataset may have changed since an earlier use
        frames, clips, items = self.needs.frames, self._clips, []
        if self.uses_ends and not self.needs.history:
            clips = [clip._replace(tail=max(clip.length - frames, 0) * bool(clip.length % frames)) for clip in clips]
        elif lost := sum(clip.length % frames for clip in clips if clip.length > frames):
            log.info("%d of %d frames are left out, after the clips' last chunks.", lost, sum(c.length for c in clips))
        for item in cached(clips):
            clip = cast(GivenClip, item.clip)
            spans = tuple(Span(clip.digest, start, start + frames) for start in clip.starts(frames))
            items.append(item._replace(spans=spans))
        return run_split(self, items, self.share)
