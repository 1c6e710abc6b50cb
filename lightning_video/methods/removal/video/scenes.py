"""Synthetic scenes for removal: an object crosses a textured background, so what lies behind it is known exactly."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_video.core.draws import seed_of

SIZE = 64
FPS = 16.0
RADII = (6.0, 10.0)  # of the object, in pixels
SPEEDS = (1.0, 3.0)  # of the object, in pixels a frame
PAN = 0.4  # the background's largest speed along each axis
# The background is a sum of waves in random colours and directions: (count, shortest and longest period, height).
WAVES = ((4, 48.0, 110.0, 0.33), (3, 24.0, 48.0, 0.16), (2, 9.0, 18.0, 0.055))


class Pair(NamedTuple):
    source: Tensor  # [3, T, H, W] in [-1, 1], with the object
    target: Tensor  # the same without it
    mask: Tensor  # bool [T, H, W]: every pixel in which the two may differ


class _Random:
    def __init__(self, *key: int | str) -> None:
        self.generator = torch.Generator().manual_seed(seed_of(*key))

    def between(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=self.generator)

    def direction(self, *shape: int) -> Tensor:
        """Unit vectors, `[*shape, 2]`."""
        angle = self.between(0, 2 * math.pi, *shape)
        return torch.stack([angle.cos(), angle.sin()], -1)


def _background(rng: _Random, points: Tensor) -> Tensor:
    """The background's colour `[T, H, W, 3]` at `points` `[T, H, W, 2]`."""
    colour = rng.between(-0.3, 0.3, 3)
    for count, shortest, longest, height in WAVES:
        frequency = 2 * math.pi * rng.direction(count) / rng.between(shortest, longest, count, 1)
        waves = torch.sin(points @ frequency.T + rng.between(0, 2 * math.pi, count))
        colour = colour + height * waves @ (rng.between(-1, 1, count, 3) + rng.between(-0.7, 0.7, count, 1))
    return 0.9 * torch.tanh(colour)


def _cover(rng: _Random, points: Tensor, times: Tensor) -> Tensor:
    """The object's coverage `[T, H, W]`: a rotated superellipse that bounces off the edges."""
    radius = rng.between(*RADII)
    room = SIZE - 2 * radius
    travelled = room * rng.between(0, 1, 2) + times * rng.between(*SPEEDS) * rng.direction()
    centres = radius + room - (travelled % (2 * room) - room).abs()
    cos, sin = rng.direction().tolist()
    offsets = (points - centres) @ torch.tensor([[cos, -sin], [sin, cos]]) * rng.between(0.85, 1.2, 2)
    power = rng.between(1.3, 4.0)
    return (radius + 0.5 - (offsets.abs() ** power).sum(-1) ** (1 / power)).clamp(0, 1)


def scene(split: str, number: int, frames: int = 1) -> Pair:
    """Render the first frames of the 64x64 scene with this number. No two splits share a scene."""
    rng, axis = _Random("scene", split, number), torch.arange(SIZE) + 0.5
    points = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1)
    times = torch.arange(frames).view(-1, 1, 1, 1)
    target = _background(rng, points + times * rng.between(-PAN, PAN, 2))
    cover = _cover(rng, points, times)
    source = torch.lerp(target, rng.between(-1, 1, 3).sign() * rng.between(0.6, 1, 3), cover[..., None])
    return Pair(source.movedim(-1, 0), target.movedim(-1, 0), cover > 0)
