"""The spatial and temporal attention of a token transformer: over whole frames, or token by token from a KV cache.

Queries, keys and values are `[B, tokens, heads, width]`, text first.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_video.methods.tokens.layout import Layout

SPATIAL, TEMPORAL = "spatial", "temporal"

Project = Callable[[Tensor], Tensor]


class Groups(NamedTuple):
    """Attention groups of equal size and mask. A slot attends only to the text and to its own group."""

    members: Tensor  # [G, L]: indices into the slots of the forward pass
    mask: Tensor  # [L, L], true where attention is allowed


class Partition(NamedTuple):
    groups: list[Groups]
    inverse: Tensor | None  # the permutation that restores slot order after grouping; None if it is unchanged


@functools.lru_cache(maxsize=32)
@torch.inference_mode(False)  # tensors that are cached during validation must also work in a backward pass
def partition(layout: Layout, frames: tuple[int, ...], channel: str, parity: int, device: torch.device) -> Partition:
    """Group slots by frame for the spatial channel, and by window of even or odd layers for the temporal one."""
    slots = layout.slots(frames)
    labels = slots // layout.area if channel == SPATIAL else layout.cells(slots, parity)
    by_mask: dict[tuple[int, bytes], tuple[list[Tensor], Tensor]] = {}
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        mask = layout.attention_mask(slots[members])
        by_mask.setdefault((len(members), mask.numpy().tobytes()), ([], mask))[0].append(members)
    groups = [Groups(torch.stack(members).to(device), mask.to(device)) for members, mask in by_mask.values()]
    order = torch.cat([each.members.flatten() for each in groups])
    return Partition(groups, None if bool((order.diff() == 1).all()) else order.argsort())


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: float = 0.0) -> Tensor:
    """`bias` is `[B, queries or 1, keys]`. Returns `[B, queries, heads * width]`."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, bias[:, None].to(q.dtype), dropout).transpose(1, 2).flatten(2)


def _bias(allowed: Tensor, value: float = 0.0) -> Tensor:
    return torch.where(allowed, value, -torch.inf)


class Cache:
    """Keys and values by layer and channel: the text, then the current frame (spatial) or every slot (temporal)."""

    def __init__(self) -> None:
        self.stored: dict[tuple[int, str], Tensor] = {}  # [2, B, T + room, heads, width]
        self.text_mask = torch.empty(0)
        self.slots = torch.empty(0)  # the slots that have been fed so far


class FullAttention:
    """Attention over text and whole frames with the training masks. Given a `cache`, it also prefills that.

    This is not a tuple or a dataclass, because sharding strategies copy those when they are passed into a block.
    """

    def __init__(
        self,
        layout: Layout,
        frames: tuple[int, ...],
        text_mask: Tensor,
        text_boost: float = 0.0,
        dropout: float = 0.0,
        cache: Cache | None = None,
    ) -> None:
        self.layout, self.frames, self.text_mask, self.cache = layout, frames, text_mask, cache
        self.text_boost, self.dropout, self.text_length = text_boost, dropout, text_mask.shape[1]
        if cache is not None:
            cache.text_mask, cache.slots = text_mask, layout.slots(frames)

    def _store(self, layer: int, channel: str, k: Tensor, v: Tensor) -> None:
        if self.cache is not None:
            room = self.layout.area * (1 if channel == SPATIAL else self.layout.frames)
            kept = torch.stack([k, v])[:, :, : self.text_length if channel == SPATIAL else None]
            self.cache.stored[layer, channel] = F.pad(kept, (0, 0, 0, 0, 0, self.text_length + room - kept.shape[2]))

    def text(self, q: Tensor, k: Tensor, v: Tensor, project: Project) -> Tensor:
        q, k, v = (x[:, : self.text_length] for x in (q, k, v))
        return project(_attend(q, k, v, _bias(self.text_mask)[:, None], self.dropout))

    def slots(self, layer: int, channel: str, q: Tensor, k: Tensor, v: Tensor, project: Project) -> Tensor:
        """Attend group by group, so that no score or mask is stored for pairs that cannot attend to each other."""
        self._store(layer, channel, k, v)
        batch, length = self.text_mask.shape
        if not self.frames:
            return q[:, :0].flatten(2)
        groups, inverse = partition(self.layout, self.frames, channel, layer % 2, q.device)
        text_bias, results = _bias(self.text_mask, self.text_boost if channel == SPATIAL else 0.0), []
        for members, mask in groups:
            count, size = members.shape
            text = torch.arange(length, device=q.device).expand(count, -1)
            keys = torch.cat([text, length + members], 1)
            qkv = [q[:, length:], k, v]
            if count > 1 or len(groups) > 1:
                qkv = [
                    x.index_select(1, index.flatten()).view(batch * count, -1, *x.shape[2:])
                    for x, index in ((q, length + members), (k, keys), (v, keys))
                ]
            bias = torch.cat([text_bias[:, None].expand(-1, size, -1), _bias(mask).expand(batch, -1, -1)], 2)
            context = _attend(qkv[0], qkv[1], qkv[2], bias.repeat_interleave(count, 0), self.dropout)
            results.append(project(context).view(batch, count * size, -1))
        joined = torch.cat(results, 1)
        return joined if inverse is None else joined.index_select(1, inverse)


class CachedAttention:
    """Attention for one new slot. Slots are decoded in an order in which each may attend to all earlier ones."""

    text_length, dropout = 0, 0.0

    def __init__(self, layout: Layout, slot: int, cache: Cache, text_boost: float) -> None:
        cache.slots = torch.cat([cache.slots, torch.tensor([slot])])
        self.cache, text = cache, _bias(cache.text_mask, text_boost)[:, None]
        self.spatial = F.pad(text, (0, slot % layout.area + 1))
        self.temporal = [F.pad(text, (0, len(cache.slots))) for _ in range(2)]
        for parity, bias in enumerate(self.temporal if layout.window else ()):
            cells = layout.cells(cache.slots, parity)
            bias[..., text.shape[2] :] = _bias(cells == cells[-1])

    def slots(self, layer: int, channel: str, q: Tensor, k: Tensor, v: Tensor, project: Project) -> Tensor:
        bias = self.spatial if channel == SPATIAL else self.temporal[layer % 2]
        keys, values = self.cache.stored[layer, channel][:, :, : bias.shape[2]]
        keys[:, -1:], values[:, -1:] = k, v
        return project(_attend(q, keys, values, bias))
