"""Temporal sampling and spatial cropping of clips for the encoder. Frames are `[..., H, W]`."""

import math
import random
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, option

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_RATE = 30  # the frame rate at which strides are counted


@option
class Frames:
    """The frames that a task takes from a video."""

    count: Count = 4  # frames in a view
    stride: Count = 8  # the distance between them, counted at 30 frames a second
    clips: Count = 1  # in evaluation: the number of start times, spread evenly over the video
    views: Count = 1  # in evaluation: views from each start, read together at stride / views
    split: Literal["consecutive", "interleaved"] = "interleaved"  # how those frames are divided among the views

    def __post_init__(self) -> None:
        if self.views > self.stride:
            raise UserError(f"views={self.views} would repeat frames at stride={self.stride}; lower views")

    def gap(self, fps: float) -> float:
        """The stride in frames of a clip at this rate."""
        return self.stride * fps / _RATE

    def drawn(self, total: int, fps: float, rng: random.Random) -> list[int]:
        gap = self.gap(fps)
        start = rng.uniform(0, max(total - gap * (self.count - 1), 0))
        return [int(start + j * gap) % total for j in range(self.count)]

    def evaluated(self, total: int, fps: float) -> list[list[int]]:
        """The frame indices of each evaluation view."""
        count, gap, views = self.views * self.count, self.stride // self.views * fps / _RATE, []
        for start in np.linspace(0, max(0, total - int(gap * count) - 1), self.clips).astype(int):
            read = np.array([int(start + j * gap) % total for j in range(count)])
            views += (
                read.reshape(self.views, -1) if self.split == "consecutive" else read.reshape(-1, self.views).T
            ).tolist()
        return views


def with_short_side(frames: Tensor, side: int) -> Tensor:
    height, width = frames.shape[-2:]
    if min(height, width) == side:
        return frames
    size = [length * side // min(height, width) for length in (height, width)]
    planes = F.interpolate(frames.reshape(1, -1, height, width), size, mode="bilinear", antialias=True)
    return planes.view(*frames.shape[:-2], *size)


def crop_corners(height: int, width: int, size: int, crops: int) -> list[tuple[int, int]]:
    """The top and left of the centre square, or of three squares along the long side."""
    shares = (0.5,) if crops == 1 else (0.0, 0.5, 1.0)
    return [(math.ceil(share * (height - size)), math.ceil(share * (width - size))) for share in shares]


def squares(frames: Tensor, size: int, crops: int = 1) -> Tensor:
    """Resize the short side to `size` and take square crops, `[crops, ..., size, size]`."""
    frames = with_short_side(frames, size)
    corners = crop_corners(frames.shape[-2], frames.shape[-1], size, crops)
    return torch.stack([frames[..., top : top + size, left : left + size] for top, left in corners])


def random_square(frames: Tensor, size: int, flip: bool, rng: random.Random) -> Tensor:
    top, left = (rng.randint(0, length - size) for length in frames.shape[-2:])
    square = frames[..., top : top + size, left : left + size]
    return square.flip(-1) if flip and rng.random() < 0.5 else square


def imagenet_normalise(pixels: Tensor) -> Tensor:
    """Normalise `[..., 3, T, H, W]` from [-1, 1] with ImageNet's mean and deviation."""
    mean, deviation = pixels.new_tensor(_IMAGENET)[..., None, None, None]
    return ((pixels + 1) / 2 - mean) / deviation


def imagenet_denormalise(pixels: Tensor) -> Tensor:
    mean, deviation = pixels.new_tensor(_IMAGENET)[..., None, None, None]
    return 2 * (pixels * deviation + mean) - 1


def spaced_frames(total: int, count: int, window: int | None) -> list[list[int]]:
    """Cut a clip into equal parts of at most `window` frames, and pick up to `count` evenly spaced frames of each."""
    parts = np.array_split(np.arange(total), math.ceil(total / (window or total)))
    count = min(count, len(parts[-1]))
    return [np.linspace(part[0], part[-1], count).round().astype(int).tolist() for part in parts]
