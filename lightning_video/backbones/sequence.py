"""Sequence parallelism: several ranks hold the same samples, and each runs the blocks on a part of their tokens.

Self-attention exchanges tokens for heads and back, as in DeepSpeed Ulysses. diffusers' exchange has a backward pass
only for sizes that divide, so tokens and heads are padded for it, and the padding is cut before attention.

Every rank computes the whole loss, and each exchange's backward pass is its transpose. The ranks' gradients therefore
average to that of one device, under any strategy that averages them over all ranks.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models.attention_dispatch import SeqAllToAllDim
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F

_TOKENS, _HEADS = 1, 2  # dimensions of [B, N, heads, d]


@dataclass(frozen=True)
class SequenceRanks:
    """The ranks that share a sample."""

    size: int = 1
    own: int = 0
    group: Any = None

    def exchanged(self, x: Tensor, scatter: int, gather: int) -> Tensor:
        """Send each rank its part of one dimension, and join what arrives along another."""
        x, tangent = forward_ad.unpack_dual(x)  # diffusers' exchange has no forward-mode rule
        x = torch.as_tensor(SeqAllToAllDim.apply(self.group, x, scatter, gather))
        return x if tangent is None else forward_ad.make_dual(x, self.exchanged(tangent, scatter, gather))


_ALONE = SequenceRanks()
_ranks = ContextVar("sequence_ranks", default=_ALONE)


@contextmanager
def splitting(ranks: SequenceRanks) -> Iterator[None]:
    """Split the tokens of every lean pass over `ranks`, which must all make the same calls with the same inputs."""
    before = _ranks.set(ranks)
    try:
        yield
    finally:
        _ranks.reset(before)


def _padded(x: Tensor, dim: int, length: int) -> Tensor:
    missing = length - x.shape[dim]
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, missing)) if missing else x


def _cat(parts: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(parts), dim) if len(parts) > 1 else parts[0]


@dataclass(frozen=True)
class Split:
    """How the tokens of one call are divided. On one rank, every method returns its input.

    A rank holds an equal part of the history and then one of the target, so a block treats them as a shorter sample.
    """

    ranks: SequenceRanks = _ALONE
    past: int = 0
    targets: int = 0

    @classmethod
    def of(cls, x: Tensor, targets: int) -> "Split":
        """Divide tokens `[B, N, width]` over the ranks that `splitting` names."""
        return cls(_ranks.get(), x.shape[1] - targets, targets)

    def _part(self, count: int) -> int:
        return (count + self.ranks.size - 1) // self.ranks.size

    @property
    def own_past(self) -> int:
        return self._part(self.past)

    @property
    def own_targets(self) -> int:
        return self._part(self.targets)

    def _counts(self, has_past: bool) -> list[int]:
        return [self.past, self.targets] if has_past else [self.targets]

    def _by_rank(self, x: Tensor) -> Tensor:
        """Pad and arrange all tokens, or all the target's, as `[B, ranks, own tokens, ...]`."""
        size, parts = self.ranks.size, x.split(self._counts(x.shape[1] > self.targets), 1)
        return _cat([_padded(part, 1, size * self._part(part.shape[1])).unflatten(1, (size, -1)) for part in parts], 2)

    def own(self, x: Tensor) -> Tensor:
        """Return a copy of this rank's part of `[B, N, ...]`."""
        return x if self.ranks.size == 1 else self._by_rank(x)[:, self.ranks.own].clone()

    def own_heads(self, rows: Tensor, heads: int) -> Tensor:
        """Return the rows, of one for each head or one for all, that belong to the heads of `by_heads`."""
        if self.ranks.size == 1:
            return rows
        count = self._part(heads)
        return _padded(rows.expand(heads, -1), 0, count * self.ranks.size).narrow(0, count * self.ranks.own, count)

    def by_heads(self, x: Tensor) -> Tensor:
        """Turn this rank's tokens of all heads, `[B, n, heads, d]`, into all tokens of its heads."""
        if (size := self.ranks.size) == 1:
            return x
        counts = self._counts(x.shape[1] > self.own_targets)
        x = self.ranks.exchanged(_padded(x, _HEADS, size * self._part(x.shape[_HEADS])), _HEADS, _TOKENS)
        parts = x.unflatten(1, (size, -1)).split([self._part(count) for count in counts], 2)
        return _cat([part.flatten(1, 2)[:, :count] for part, count in zip(parts, counts, strict=True)], 1)

    def by_tokens(self, x: Tensor, heads: int) -> Tensor:
        """Undo `by_heads`."""
        if self.ranks.size == 1:
            return x
        return self.ranks.exchanged(self._by_rank(x).flatten(1, 2), _TOKENS, _HEADS)[:, :, :heads]

    def joined(self, x: Tensor) -> Tensor:
        """Undo `own` for `[B, n, width]`, on every rank."""
        if (size := self.ranks.size) == 1:
            return x
        return self.by_heads(x[:, :, None].expand(-1, -1, size, -1))[:, :, 0].contiguous()


UNSPLIT = Split()
