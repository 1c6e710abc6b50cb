"""The input of removal: a source and its masks, read frame by frame and written back in the source's format."""

import dataclasses
import itertools
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, Whole, option
from lightning_video.core.request import Request
from lightning_video.media import video_out
from lightning_video.media.pictures import frame_files, profile_of, unconverted
from lightning_video.media.video_in import IMAGE_SUFFIXES, frame_rate, iter_frames
from lightning_video.methods.removal.masks import MaskFile
from lightning_video.methods.removal.paste import Paste, resized_mask

MAX_JITTER = 1.5e-3  # seconds of jitter that still count as a constant rate: some containers round to milliseconds

Labels = Annotated[tuple[Whole, ...], Field(min_length=1), BeforeValidator(lambda v: [v] if isinstance(v, int) else v)]


class Edit:
    """A source and its masks, which are streamed and never kept in memory. `limit` caps the number of frames.

    The constructor reads both to the end, so that a bad file fails before a model is loaded.
    """

    def __init__(self, source: Path, masks: MaskFile, limit: int | None = None) -> None:
        self.source, self.masks, self.times = source, masks, array("d")
        with about("input"):
            self.fps = frame_rate(source)
            for time, pixels in iter_frames(source):
                self.times.append(time)
                self.height, self.width = pixels.shape[:2]
        with about("mask"):
            masks.check_fit(self.height, self.width, len(self.times), source)
            self.union = resized_mask(masks.check()[None], self.height, self.width)[0]  # the holes of all frames
        self.whole = limit is None or limit >= len(self.times)
        self.times = self.times[:limit]
        self.files = frame_files(source) if source.is_dir() else [source] * (source.suffix.lower() in IMAGE_SUFFIXES)
        self.profiles = [profile_of(file) for file in self.files]

    def __len__(self) -> int:
        return len(self.times)

    @property
    def is_picture(self) -> bool:
        return len(self) == 1 and self.source.is_file() and self.source.suffix.lower() in IMAGE_SUFFIXES

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each frame, uint8 `[H, W, 3]`, with its mask, bool `[H, W]`."""
        shown = enumerate(itertools.islice(iter_frames(self.source), len(self)))
        kept = {index for index, profile in enumerate(self.profiles) if profile}
        frames = (torch.from_numpy(unconverted(self.files[n]) if n in kept else pixels) for n, (_, pixels) in shown)
        return zip(frames, self.masks.fitted(self.height, self.width), strict=False)

    def check_output(self, output: Path) -> None:
        video_out.check_output(output, picture=len(self) == 1, input=self.source, mask=self.masks.path)

    def write(self, output: Path, frames: Iterable[Tensor]) -> None:
        """Write the result with the source's timestamps and sound, or with the names of its frames."""
        self.check_output(output)
        if video_out.is_picture(output):
            (frame,) = frames
            return video_out.write_picture(output, frame, next(iter(self.profiles), None))
        steady = all(abs(time - index / self.fps) < MAX_JITTER for index, time in enumerate(self.times))
        stems = [path.stem for path in frame_files(self.source)] if self.source.is_dir() else []
        original = video_out.Original(
            times=None if steady else self.times,
            names=stems if len(set(stems)) >= max(len(stems), len(self)) else None,
            sound=None if self.source.is_dir() or self.source.suffix.lower() in IMAGE_SUFFIXES else self.source,
            whole=self.whole,
            profiles=self.profiles,
        )
        video_out.write_video(output, frames, self.fps, original)


@option
class RemovalRequest(Request):
    """The settings of `generate` for removal. A field that is None keeps the run's value."""

    mask: Location | None = None  # a picture, a folder of pictures or a video
    invert: bool = False  # the hole is what is black, or erased
    labels: Labels | None = None  # the palette indices or grey levels that make the hole
    paste: Literal["feather", "blur", "none"] | None = None  # this and the next three override `Paste`
    dilation: Whole | None = None
    closing: Whole | None = None
    compensate: bool | None = None
    steps: Count | None = None
    guidance: Annotated[float, Field(ge=1)] | None = None
    strength: Annotated[float, Field(gt=0, le=1)] = 1.0  # below 1, sampling starts from the source with its object

    @cached_property
    def edit(self) -> Edit:
        if self.source is None:
            raise UserError("input: there is none; give the picture, video or frame folder to remove an object from")
        if self.mask is None:
            raise UserError("mask: there is none; give a picture, frame folder or video in which the object is white")
        return Edit(self.source, MaskFile(absolute(self.mask), self.invert, self.labels), self.frames)

    def pasting(self, default: Paste) -> Paste:
        given = {"kind": self.paste, "dilation": self.dilation, "closing": self.closing, "compensate": self.compensate}
        changes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        return dataclasses.replace(default, **changes)

    def kept_steps(self, steps: int) -> int:
        """The number of final sampling steps that run at this `strength`."""
        if (kept := int(steps * self.strength + 1e-9)) == 0:
            raise UserError(f"strength={self.strength} leaves none of the {steps} steps; raise strength or steps")
        return kept
