"""Batches of token sequences, packed into the rows of one matrix.

Each layer is then called once for inputs and targets alike, whatever the task, as sharded weights need.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_video.core.draws import Draws
from lightning_video.methods.perceiver.batches import attributes


class KVCache:
    """The KV cache of caption decoding, by layer. The trailing query tokens are not stored."""

    def __init__(self) -> None:
        self.rows: dict[str, Tensor] = {}
        self.prompts: dict[str, Tensor] = {}  # deep prompts keep the experts that the prefix chose

    @property
    def length(self) -> int:
        return next((rows.shape[1] for rows in self.rows.values()), 0)

    def extended(self, name: str, rows: Tensor, queries: int) -> Tensor:
        rows = torch.cat([self.rows[name], rows], 1) if name in self.rows else rows
        self.rows[name] = rows[:, : rows.shape[1] - queries]
        return rows

    def select(self, index: Tensor) -> None:
        self.rows = {name: rows[index] for name, rows in self.rows.items()}


class Tokens(NamedTuple):
    """A batch of sequences: the leading SPE, any prompts, the patches of `pixels`, then `ids`."""

    route: str
    pixels: Tensor | None = None  # [B, C, T, H, W]
    ids: Tensor | None = None  # [B, L]
    valid: Tensor | None = None  # [B, L], bool: false for padding
    read: Tensor | None = None  # [B, L], bool: the output positions; by default the leading SPE
    target: bool = False
    classes: bool = False  # whether label prompts (for a target) or the FC prompt (for an input) apply
    queries: int = 0  # the number of trailing ids that are caption queries; with any, the text is causal
    positions: Tensor | None = None  # [L]; by default they count from 0
    first_frame: int = 0  # the first row of the temporal table that is used
    first: int | None = None  # for a slice of a shared target set, the index of its first member
    draws: Draws | None = None  # set in training
    memory: KVCache | None = None  # set in decoding; once it holds the prefix, only `ids` are encoded

    @property
    def size(self) -> int:
        return len(next(x for x in (self.pixels, self.ids) if x is not None))

    def uniform(self, name: str, *shape: int) -> Tensor:
        """Uniform noise `[B, *shape]`. A member of a shared target set gets the same values on every rank."""
        assert self.draws is not None
        if self.first is None:
            return self.draws.branch(name).uniform(*shape)
        return self.shared_uniform(name, self.first + self.size, *shape)[self.first :]

    def shared_uniform(self, name: str, *shape: int) -> Tensor:
        assert self.draws is not None
        return Draws((*self.draws.key, "shared", name), [0], self.draws.device).uniform(*shape)[0]


def caption_mask(prefix: int, positions: Tensor, queries: int) -> Tensor:
    """The attention mask of captioning: every token sees the prefix and itself, and text also sees earlier words."""
    is_word = torch.arange(len(positions), device=positions.device) < len(positions) - queries
    text = (is_word & (positions < positions[:, None])).fill_diagonal_(True)
    return F.pad(F.pad(text, (0, 0, prefix, 0)), (prefix, 0), value=True)


class Segment(NamedTuple):
    """A run of one modality in each sequence of a batch. Its rows go sequence by sequence."""

    tokens: Tokens
    length: int
    visual: bool

    @property
    def rows(self) -> int:
        return self.tokens.size * self.length

    @property
    def causal(self) -> bool:
        return bool(self.tokens.queries) and not self.visual

    @property
    def attributes(self) -> str:
        return attributes(self.tokens.route, visual=self.visual, target=self.tokens.target, causal=self.causal)

    def valid(self, device: torch.device) -> Tensor:
        """`[B, length]`, false for padding."""
        if self.visual or (valid := self.tokens.valid) is None:
            return torch.ones(self.tokens.size, self.length, dtype=torch.bool, device=device)
        return F.pad(valid, (self.length - valid.shape[1], 0), value=True)


def _mask(segments: Sequence[Segment], device: torch.device) -> Tensor | None:
    """The attention mask `[B or 1, 1, S or 1, cached + S]`, or None for full attention."""
    tokens = segments[0].tokens
    if tokens.queries:  # padding comes after every real word, so none sees it
        assert tokens.positions is not None
        prefix = sum(segment.length for segment in segments) - len(tokens.positions)
        cached = tokens.memory.length if tokens.memory else 0
        return F.pad(caption_mask(prefix, tokens.positions, tokens.queries), (cached, 0), value=True)[None, None]
    if tokens.valid is None:
        return None
    return torch.cat([segment.valid(device) for segment in segments], 1)[:, None, None]


class Layout:
    """Where the segments of some batches lie in the packed rows. Deep prompts come last, a set for each batch."""

    def __init__(self, batches: Sequence[Sequence[Segment]], deep: Sequence[int], device: torch.device) -> None:
        self.batches, self.deep, self.device = batches, list(deep), device
        self.tokens = [batch[0].tokens for batch in batches]
        self.segments = [segment for batch in batches for segment in batch]
        self.rows = [segment.rows for segment in self.segments]
        self.firsts = list(itertools.accumulate(map(len, batches), initial=0))[:-1]  # each batch's first segment
        self.masks = [_mask(batch, device) for batch in batches]

    def split(self, x: Tensor) -> list[Tensor]:
        """Unpack the rows to `[B, S, width]` for each batch."""
        parts = iter(x.split(self.rows))
        runs = [[next(parts).unflatten(0, (-1, segment.length)) for segment in batch] for batch in self.batches]
        return [run[0] if len(run) == 1 else torch.cat(run, 1) for run in runs]

    def join(self, sequences: Sequence[Tensor]) -> Tensor:
        lengths = ([segment.length for segment in batch] for batch in self.batches)
        return torch.cat([run.flatten(0, 1) for x, n in zip(sequences, lengths, strict=True) for run in x.split(n, 1)])

    def uniform(self, name: str, *shape: int, each_token: bool) -> Tensor:
        """`[rows, *shape]`: a draw for each token, or one that the tokens of a sequence share."""
        draws = []
        for tokens, batch in zip(self.tokens, self.batches, strict=True):
            length = sum(segment.length for segment in batch)
            drawn = tokens.uniform(name, length if each_token else 1, *shape)
            draws.append(drawn.expand(-1, length, *shape))
        return self.join(draws)

    def read(self) -> list[Tensor]:
        """For each batch, the indices of the rows that give its features."""
        found = []
        numbers = self.split(torch.arange(sum(self.rows), device=self.device))
        for tokens, rows in zip(self.tokens, numbers, strict=True):
            found.append(rows[:, 0] if tokens.read is None else rows[:, -tokens.read.shape[1] :][tokens.read])
        return found

    def _with_cached(self, name: str, sequences: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(self.tokens, sequences, strict=True)
        return [x if t.memory is None else t.memory.extended(name, x, t.queries) for t, x in pairs]

    def attend(self, qkv: Tensor, heads: int, name: str) -> Tensor:
        """Self-attention within each sequence. Deep prompts are extra keys and values that every query sees."""
        own, *prompts = list(qkv.split([sum(self.rows), *self.deep])) if any(self.deep) else [qkv]
        sequences, results = self.split(own), []
        for index, (x, context) in enumerate(zip(sequences, self._with_cached(name, sequences), strict=True)):
            mask = self.masks[index]
            if prompts:
                if (memory := self.tokens[index].memory) is not None:
                    prompts[index] = memory.prompts.setdefault(name, prompts[index])
                context = torch.cat([prompts[index].expand(len(x), -1, -1), context], 1)
                mask = None if mask is None else F.pad(mask, (self.deep[index], 0), value=True)
            q, k, v = context.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()
            q = q if context is x else q[:, :, -x.shape[1] :]
            results.append(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return self.join(results)

    def pooled(self, x: Tensor, query: Tensor, name: str) -> Tensor:
        """For each token, an attention-pooled summary of the tokens that it may see."""
        sequences, results = self.split(x), []
        for own, context, mask in zip(sequences, self._with_cached(name, sequences), self.masks, strict=True):
            scores = (context @ query)[:, None] / len(query) ** 0.5
            scores = scores if mask is None else torch.where(mask[:, 0], scores, -torch.inf)
            results.append((scores.softmax(-1) @ context).expand_as(own))
        return self.join(results)
