"""Aspect-ratio and length buckets, and how a clip is cut into chunks."""

import math
from collections.abc import Sequence

from lightning_video.core.errors import UserError

Size = tuple[int, int]  # height and width
Shape = tuple[int, int, int]  # frames, height and width
MAX_ASPECT = 3  # the largest aspect ratio of a bucket
STEPS = 8  # the short side shrinks by about 1 / STEPS of the square's from one bucket to the next


def ladder(side: int, unit: int | None) -> list[Size]:
    """The buckets for `side`: the square, and sizes of about its area whose sides are multiples of `unit`."""
    sizes = [(side, side)]
    if unit is not None and side % unit == 0:
        step = unit * max(round(side / STEPS / unit), 1)
        for short in range(side - step, 0, -step):
            if (long := unit * round(side * side / short / unit)) <= MAX_ASPECT * short:
                sizes += [(short, long), (long, short)]
    return sizes


def nearest(sizes: Sequence[Size], height: int, width: int) -> Size:
    """The bucket with the closest aspect ratio; ties go to the closest height."""
    return min(sizes, key=lambda s: (abs(math.log(s[0] * width / (s[1] * height))), abs(math.log(s[0] / height))))


def same_area(size: Sequence[int], shape: Sequence[int], unit: int) -> Size:
    """The size with the aspect ratio of `shape` and about the area of `size`, whose sides are multiples of `unit`."""
    scale = math.sqrt(size[0] * size[1] / (shape[0] * shape[1])) / unit
    return unit * max(round(shape[0] * scale), 1), unit * max(round(shape[1] * scale), 1)


def largest(shapes: Sequence[Shape]) -> list[Shape]:
    """The shapes that no other matches in both length and area, longest first."""
    found: list[Shape] = []
    for shape in sorted(shapes, key=lambda shape: (-shape[0], -math.prod(shape))):
        if not found or math.prod(shape[1:]) > math.prod(found[-1][1:]):
            found.append(shape)
    return found


def length_bucket(frames: int, lengths: Sequence[int]) -> int:
    return max((length for length in lengths if length <= frames), default=frames)


def chunking(frames: int, chunk: int, shorter: bool, fps: float | None, time_stride: int) -> tuple[int, int]:
    """How many chunks a clip of so many frames gives, and their length. `fps` is None for a still."""
    if frames >= chunk:
        return frames // chunk, chunk
    least = chunk if not shorter else 1 if fps is None else min(time_stride + 1, chunk)
    if frames >= least:
        return 1, frames - (frames - 1) % time_stride
    has = "is a still" if fps is None else f"has {frames} frames at {fps:g} fps"
    raise UserError(f"it is too short: it {has}, and this experiment needs at least {least} frames")


def window_starts(frames: int, length: int, stride: int | None, windows: int | None) -> list[int]:
    """The first frames of windows that begin every `stride` frames, or of so many evenly spaced ones, end to end."""
    if windows is None:
        return [*range(0, frames - length + 1, stride or frames)]
    return sorted({number * (frames - length) // max(windows - 1, 1) for number in range(windows)})


def chunk_starts(frames: int, count: int, length: int, to_end: bool) -> list[int]:
    """The first frames of `count` consecutive chunks. With `to_end`, an overlapping one more reaches the clip's end."""
    return [*range(0, count * length, length)] + [frames - length] * (to_end and frames > count * length)
