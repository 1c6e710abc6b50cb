"""Synthetic scenes for removal: an object hides part of a textured picture, which is known exactly."""

import math
from typing import Literal, NamedTuple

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
DISC, CORE = 24.0, 8.0  # the radii of a disc and of its core
SOFTNESS = 5.0  # the width of their edges, since the starters' codec cannot copy sharp ones
DISC_SPEEDS = (0.0, 1.0)
LIDS = (10.0, 11.0)  # the radii of an object that hides a core

World = Literal["waves", "discs"]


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


def _bouncing(rng: _Random, radius: Tensor, speeds: tuple[float, float], times: Tensor) -> Tensor:
    """The centres of something that bounces off the edges."""
    room = SIZE - 2 * radius
    travelled = room * rng.between(0, 1, 2) + times * rng.between(*speeds) * rng.direction()
    return radius + room - (travelled % (2 * room) - room).abs()


def _superellipse(rng: _Random, offsets: Tensor, radius: Tensor, least_power: float) -> Tensor:
    """The coverage `[T, H, W]` of a rotated shape between a diamond and a square, at `offsets` from its centre."""
    cos, sin = rng.direction().tolist()
    offsets = offsets @ torch.tensor([[cos, -sin], [sin, cos]]) * rng.between(0.85, 1.2, 2)
    power = rng.between(least_power, 4.0)
    return (radius + 0.5 - (offsets.abs() ** power).sum(-1) ** (1 / power)).clamp(0, 1)


def _vivid(rng: _Random) -> Tensor:
    return rng.between(-1, 1, 3).sign() * rng.between(0.6, 1, 3)


def _with_disc(rng: _Random, background: Tensor, offsets: Tensor) -> Tensor:
    """Paint a disc of two halves. Its core has the opposite colours, and is cut by the same edge."""
    side = (offsets @ rng.direction() / SOFTNESS + 0.5).clamp(0, 1)[..., None]
    colours, distance = 0.7 * torch.lerp(_vivid(rng), _vivid(rng), side), offsets.norm(dim=-1, keepdim=True)
    disc = torch.lerp(background, colours, ((DISC - distance) / SOFTNESS + 0.5).clamp(0, 1))
    return torch.lerp(disc, -colours, ((CORE - distance) / SOFTNESS + 0.5).clamp(0, 1))


def scene(split: str, number: int, frames: int = 1, world: World = "waves") -> Pair:
    """Render the first frames of the 64x64 scene with this number. No two splits share a scene.

    In `waves` the object crosses the background. In `discs` it rides on a disc, whose core it never uncovers; a third
    of the training scenes there are of `waves`, so that a model also fills holes that have no disc around them.
    """
    rng, axis = _Random("scene", split, number), torch.arange(SIZE) + 0.5
    points = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1)
    times = torch.arange(frames).view(-1, 1, 1, 1)
    target = _background(rng, points + times * rng.between(-PAN, PAN, 2))
    if world == "discs" and (split == "validation" or number % 3):
        offsets = points - _bouncing(rng, torch.tensor(DISC - 2), DISC_SPEEDS, times)
        target, cover = _with_disc(rng, target, offsets), _superellipse(rng, offsets, rng.between(*LIDS), 2.0)
    else:
        radius = rng.between(*RADII)
        cover = _superellipse(rng, points - _bouncing(rng, radius, SPEEDS, times), radius, 1.3)
    source = torch.lerp(target, _vivid(rng), cover[..., None])
    return Pair(source.movedim(-1, 0), target.movedim(-1, 0), cover > 0)
