"""Randomness as a pure function of a key, so that any split of a batch, and any resume, draws the same values."""

import hashlib
import math
import random
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

Key = tuple[int | str, ...]


def seed_of(*key: int | str) -> int:
    """Hash a key into a 63-bit seed."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


class Draws:
    """One stream for each sample of a batch, and one that the whole global batch shares.

    `samples` are places in the global batch, never ranks. A choice that changes which network calls are made
    must come from `shared`, so that every rank makes it alike. Values are drawn on the CPU, whatever the device.
    """

    def __init__(self, key: Key, samples: Sequence[int], device: torch.device | str = "cpu") -> None:
        self.key, self.samples, self.device = key, samples, device

    @cached_property
    def shared(self) -> random.Random:
        return random.Random(seed_of(*self.key))

    def branch(self, name: int | str) -> "Draws":
        """Return independent streams, without advancing these."""
        return Draws((*self.key, "branch", name), self.samples, self.device)

    def on_host(self) -> "Draws":
        """Return the same streams with CPU output, so that reading a value does not synchronise the GPU."""
        if torch.device(self.device).type == "cpu":
            return self
        host = Draws(self.key, self.samples)
        vars(host).update(shared=self.shared, _streams=self._streams)
        return host

    @cached_property
    def _streams(self) -> list[torch.Generator]:
        return [torch.Generator().manual_seed(seed_of(*self.key, sample)) for sample in self.samples]

    def _each(self, draw: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
        rows = [draw(tuple(shape), generator=stream, dtype=torch.float32, device="cpu") for stream in self._streams]
        return torch.stack(rows).to(self.device, non_blocking=True)

    def normal(self, *shape: int) -> Tensor:
        """Draw standard normal noise `[B, *shape]`."""
        return self._each(torch.randn, shape)

    def like(self, x: Tensor) -> Tensor:
        """Draw standard normal noise in the shape of the batch `x`."""
        return self.normal(*x.shape[1:])

    def uniform(self, *shape: int) -> Tensor:
        """Draw `[B, *shape]` values uniformly from [0, 1)."""
        return self._each(torch.rand, shape)

    def chance(self, probability: float, *shape: int) -> Tensor:
        return self.uniform(*shape) < probability

    def integers(self, count: int) -> Tensor:
        """Draw an integer from 0 to `count` - 1 for each sample."""
        return (self.uniform() * count).long().clamp(max=count - 1)

    def beta(self, a: float, b: float) -> Tensor:
        """Draw a value from Beta(a, b) for each sample."""
        values = [random.Random(u).betavariate(a, b) for u in self.on_host().uniform().tolist()]
        return torch.tensor(values).to(self.device, non_blocking=True)

    def blocks(self, x: Tensor, gamma: float) -> Tensor:
        """Draw unit noise like `x`, with covariance -gamma inside each 2x2 block and none between blocks.

        The closed form also holds at gamma = 1/3, where the covariance is singular and has no Cholesky factor.
        """
        white = self.like(x).unflatten(-1, (-1, 2)).unflatten(-3, (-1, 2))
        removed = 1 - math.sqrt(max(1 - 3 * gamma, 0) / (1 + gamma))
        return (math.sqrt(1 + gamma) * (white - removed * white.mean((-3, -1), keepdim=True))).reshape(x.shape)
