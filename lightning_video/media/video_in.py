"""Reading clips, stills and frame folders as a player shows them."""

import itertools
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_video.core.errors import UserError
from lightning_video.core.files import absolute
from lightning_video.media import limits
from lightning_video.media.decoding import clip_frames, declared_rate, declared_seconds, opened
from lightning_video.media.pictures import (
    DEFAULT_FPS,
    IMAGE_SUFFIXES,
    LazyFrame,
    Note,
    folder_frames,
    is_clutter,
    natural_order,
    picture_frames,
)
from lightning_video.media.playing import playable, player
from lightning_video.media.video_out import write_video

__all__ = [
    "DEFAULT_FPS",
    "IMAGE_SUFFIXES",
    "VIDEO_SUFFIXES",
    "Video",
    "fitted",
    "frame_rate",
    "frames_at",
    "is_clutter",
    "iter_frames",
    "lazy_frames",
    "natural_order",
    "read_video",
    "resampled",
]

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".divx", ".gif", ".wmv", ".asf"}
    | {".mpg", ".mpeg", ".m2v", ".vob", ".mod", ".ts", ".mts", ".m2t", ".m2ts", ".flv", ".ogv", ".mxf", ".dv", ".nut"}
    | {".y4m", ".ivf", ".h264", ".264", ".h265", ".hevc", ".mjpeg", ".mjpg"}
)

log = logging.getLogger(__name__)

T = TypeVar("T")
Frame = tuple[float, np.ndarray]  # seconds from the first frame, and uint8 [H, W, 3]


class Video(NamedTuple):
    frames: Tensor  # uint8 [T, H, W, 3]
    times: Tensor  # seconds, [T]

    def save(self, path: str | Path) -> Path:
        """Write a video file at the clip's mean rate, or a folder of PNGs if `path` has no suffix."""
        write_video(absolute(path), self.frames, self.fps)
        return absolute(path)

    @property
    def fps(self) -> float:
        """The mean frame rate."""
        span = float(self.times[-1] - self.times[0])
        return (len(self.times) - 1) / span if span > 0 else DEFAULT_FPS

    def __repr__(self) -> str:
        count, height, width, _ = self.frames.shape
        return f"Video({count} frames of {height}x{width}, {self.fps:.4g} fps)"

    def _repr_html_(self) -> str:
        """Play the video in a notebook."""
        return player(playable(self.frames, self.fps), max(self.frames.shape[2], 256))


def _is_pictures(path: Path) -> bool:
    if not path.exists():
        raise UserError(f"{path} does not exist; give a video, a picture or a folder of frames")
    return path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES


def lazy_frames(path: Path, note: Note = log.warning, start: float = 0.0) -> Iterator[LazyFrame]:
    """Yield frames of one size from the time `start` on. Pixels are converted lazily, so skipping a frame is cheap."""
    if not _is_pictures(path):
        frames = clip_frames(path, note, start)
    elif path.is_dir():
        frames = folder_frames(path, round(start * DEFAULT_FPS))
    else:
        frames = (shown for shown in picture_frames(path) if shown.time >= start)
    if (first := next(frames, None)) is None:
        raise UserError(f"{path} holds no frames; give a video, a picture or a folder of frames")
    yield first
    yield from frames


def iter_frames(path: Path) -> Iterator[Frame]:
    """Yield each frame's time and pixels. All frames have one size."""
    return ((shown.time, shown.pixels(1)) for shown in lazy_frames(path))


def frame_rate(path: Path) -> float:
    """The mean frame rate, from the header."""
    if not _is_pictures(path):
        with opened(path) as stream:
            return declared_rate(stream)
    if path.is_dir():
        return DEFAULT_FPS
    times = [shown.time for shown in picture_frames(path)]
    return (len(times) - 1) / times[-1] if len(times) > 1 else DEFAULT_FPS


def _check_fits(path: Path, size: int) -> None:
    if size > limits.MOST_IN_MEMORY:
        raise UserError(
            f"{path} is too large to read whole: the limit is {limits.MOST_IN_MEMORY // 2**30} GiB of frames; "
            "cut it shorter, or train on it as it is, which reads a frame at a time"
        )


def read_video(path: str | Path) -> Video:
    """Read a whole clip, still or frame folder into memory."""
    path = Path(path).expanduser()
    if not _is_pictures(path):
        with opened(path) as stream:
            count = min(stream.frames or limits.MOST_FRAMES, int(declared_seconds(stream) * declared_rate(stream)))
            _check_fits(path, 3 * stream.height * stream.width * count)
    times, data = [], bytearray()  # grows in place; stacking would double the memory
    for time, pixels in iter_frames(path):
        _check_fits(path, len(data) + pixels.size)
        times.append(time)
        data += pixels.data
    frames = torch.frombuffer(data, dtype=torch.uint8).view(len(times), *pixels.shape)
    return Video(frames, torch.tensor(times, dtype=torch.float64))


def resampled(frames: Iterable[tuple[float, T]], fps: float) -> Iterator[T]:
    """Resample to a constant rate by yielding the frame that is on screen at each tick.

    A frame counts from just under half a step before its timestamp, so that jitter and ties do not cause judder.
    """
    tick, start, before, gaps = 0, 0.0, None, deque[float](maxlen=2)
    for time, frame in frames:
        if before is None:
            start = time
        else:
            gaps.append(gap := time - before[0])
            while start + tick / fps < time - 0.45 * min(gap, 1 / fps):
                tick += 1
                yield before[1]
        before = time, frame
    last = min(gaps, default=1 / fps)  # a pause before the last frame says nothing of how long that is shown
    while before is not None and start + tick / fps < before[0] + max(last - 0.5 / fps, 1e-6):
        tick += 1
        yield before[1]


def frames_at(path: Path, fps: float) -> Iterator[np.ndarray]:
    """Yield frames resampled to `fps`. A frame folder has no rate of its own, so each of its frames comes once."""
    return (pixels for _, pixels in iter_frames(path)) if path.is_dir() else resampled(iter_frames(path), fps)


def read_picture(path: Path) -> np.ndarray:
    """The pixels of a file that holds one frame."""
    first, *more = (pixels for _, pixels in itertools.islice(iter_frames(path), 2))
    if more:
        raise UserError(f"{path} has several frames, and this model takes one picture; save the one that you mean")
    return first


def fitted(pixels: np.ndarray, height: int, width: int) -> Tensor:
    """One frame, centre-cropped to this shape and resized, as `[3, height, width]` in [-1, 1]."""
    rows, columns, _ = pixels.shape
    keep_rows, keep_columns = max(min(rows, columns * height // width), 1), max(min(columns, rows * width // height), 1)
    top, left = (rows - keep_rows) // 2, (columns - keep_columns) // 2
    cropped = torch.from_numpy(pixels)[top : top + keep_rows, left : left + keep_columns].permute(2, 0, 1)
    return F.interpolate(cropped[None].float(), (height, width), mode="bilinear", antialias=True)[0] / 127.5 - 1
