"""Cropping pictures around their holes; training follows Moebius's rules. Masks are bool `[H, W]`."""

import random

import torch
from torch import Tensor

from lightning_video.methods.removal.paste import Box, bounds, dilate, focus


def randomly_dilated(mask: Tensor, rng: random.Random) -> Tensor:
    """With a chance of 99%, dilate once or twice with a square of side 3, 5 or 7."""
    if rng.random() >= 0.99:
        return mask
    return dilate(mask, 1 + (rng.choice((3, 5, 7)) - 1) * rng.randint(1, 2))


def square_around(mask: Tensor, rng: random.Random) -> tuple[slice, slice]:
    """A random square crop as wide as the short side, placed so that it reaches the middle of the mask."""
    side, length, axis = min(mask.shape), max(mask.shape), int(mask.shape[1] > mask.shape[0])
    low, high = 0, length - side + 1
    if marked := mask.any(1 - axis).nonzero()[:, 0].tolist():
        middle = (marked[0] + marked[-1]) // 2
        low = max(0, min(length - side - 1, middle - side))
        high = max(low + 1, min(length - side, middle))
    start = rng.randrange(low, high)
    return (slice(None), slice(start, start + side)) if axis else (slice(start, start + side), slice(None))


def window_around(mask: Tensor, side: int) -> Box:
    """A crop three times as wide as the holes and at least `side`, as far as the picture allows."""
    widened = torch.zeros_like(mask)
    if (box := bounds(mask)) is not None:
        more = max(box.bottom - box.top, box.right - box.left) // 4  # `focus` doubles the rest
        widened[max(box.top - more, 0) : box.bottom + more, max(box.left - more, 0) : box.right + more] = True
    return focus(widened, side, side)
