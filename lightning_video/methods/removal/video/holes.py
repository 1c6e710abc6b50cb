"""Moving holes for training, and their mapping to the latent grid of the causal VAE."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_video.core.option import NonNegative, Probability, option
from lightning_video.diffusion.flow import sample_mean
from lightning_video.methods.removal.mask_presets import read_preset
from lightning_video.methods.removal.paste import bounds
from lightning_video.methods.removal.random_masks import RandomMasks

MASK_CHANNELS = 4  # one for each pixel frame of a latent frame
SIDE = 240  # the short side that speeds are stated for
SPEED_JITTER = 0.5  # as a share of the highest speed
HEADING_JITTER = 0.25  # radians a frame


def latent_mask(mask: Tensor, stride: int) -> Tensor:
    """Pack `[B, 4n + 1, H, W]` into `[B, 4, n + 1, H / stride, W / stride]`, so that no frame's hole is lost.

    Latent frame 0 stands for pixel frame 0, and latent frame i for frames 4i - 3 to 4i.
    """
    pooled = F.max_pool2d(mask.float(), stride)
    frames = torch.cat([pooled[:, :1].expand(-1, MASK_CHANNELS - 1, -1, -1), pooled], 1)
    return frames.unflatten(1, (-1, MASK_CHANNELS)).transpose(1, 2)


def hole_emphasis(condition: Tensor, extra: float) -> Tensor:
    """Loss weights of 1 + `extra` in holes and 1 elsewhere, normalised to a mean of 1 for each sample."""
    weights = 1 + extra * condition[:, :MASK_CHANNELS].amax(1, keepdim=True)
    return weights / sample_mean(weights).view(-1, 1, 1, 1, 1)


@option
class MovingMasks:
    """Holes for clips that have no mask of their own."""

    shapes: RandomMasks = RandomMasks()
    borrowed: Probability = 0.5  # the share of holes that reuse another clip's object masks, if any clip has some
    still: Probability = 0.5  # the share of random shapes that do not move
    speed: NonNegative = 3.0  # the top speed in pixels a frame, at a short side of 240; it scales with the size

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the settings, and with the content of a preset file."""
        return repr((self, read_preset(self.shapes.preset)))

    def draw(self, height: int, width: int, rng: random.Random) -> Iterator[Tensor]:
        """Yield a bool mask `[height, width]` for each frame, endlessly."""
        return self.moved([self.shapes.draw(height, width, rng)], rng)

    def moved(self, masks: Sequence[Tensor], rng: random.Random) -> Iterator[Tensor]:
        """Play the masks back and forth while they move along a random path that bounces off the edges."""
        played, box = itertools.cycle([*masks, *masks[-2:0:-1]]), bounds(masks[0])
        if rng.random() < self.still or box is None:
            yield from played
            return
        height, width = masks[0].shape
        fastest = self.speed * min(height, width) / SIDE
        speed, heading = rng.uniform(0, fastest), rng.uniform(0, 2 * math.pi)
        start = y, x = (box.top + box.bottom) / 2, (box.left + box.right) / 2
        for mask in played:
            down, right = round(y - start[0]), round(x - start[1])
            yield F.pad(mask, (right, -right, down, -down))
            step, heading = rng.gauss(speed, SPEED_JITTER * fastest), rng.gauss(heading, HEADING_JITTER)
            y, x = y + step * math.sin(heading), x + step * math.cos(heading)
            if not 0 <= y <= height:
                y, heading = min(max(y, 0), height), -heading
            if not 0 <= x <= width:
                x, heading = min(max(x, 0), width), math.pi - heading
