"""Distilling on the student's own chunks, from no history."""

import math
from collections.abc import Callable, Sequence
from random import Random

import torch
from torch import Tensor

from lightning_video.core.batches import History
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Probability, Whole, option
from lightning_video.diffusion.distill import AnnealedBeta
from lightning_video.diffusion.few_step import Simulated
from lightning_video.diffusion.history import HistoryWindow


@option
class ChunkRange:
    """A number of chunks that is drawn anew at each step."""

    low: Count = 1  # the fewest chunks
    high: Count = 3  # the most chunks
    beta: AnnealedBeta | None = None  # uniform if absent
    cold_start: Whole = 0  # until this step the number is `low`
    one_more_from: Whole | None = None  # but from this step of the cold start on, `low` + 1

    def __post_init__(self) -> None:
        if self.high < self.low + (self.one_more_from is None):
            raise UserError(f"high={self.high} must exceed low={self.low}; for a fixed number, give that number")
        if self.one_more_from is not None and self.one_more_from >= self.cold_start:
            raise UserError(f"one_more_from={self.one_more_from} must come before cold_start={self.cold_start}")

    @property
    def most(self) -> int:
        return max(self.high, self.low + 1)

    def draw(self, stream: Random, step: int) -> int:
        if step < self.cold_start:
            return self.low + (self.one_more_from is not None and step >= self.one_more_from)
        u = stream.random() if self.beta is None else stream.betavariate(*self.beta.parameters(step))
        return round(self.low + u * (self.high - self.low))


@option
class SelfRollout:
    """The teacher and critic see the last frames of a rollout, and no history tokens."""

    probability: Probability = 1.0  # share of iterations; the others use real history
    chunks: Count | ChunkRange = 1
    frames: Count | None = None  # latent frames that are scored; one chunk by default
    last_chunk_only: bool = False  # when more chunks are rolled out than scored, only the last carries gradient
    skip_first: bool = False  # from the third chunk on, the anchor is the second chunk's first frame
    reencode: bool = False  # decode the chunks and encode them as one clip, which is what a Wan teacher knows

    def scored(self, window: HistoryWindow) -> int:
        """Count the chunks, at the end of a rollout, that hold the scored frames."""
        return math.ceil((self.frames or window.chunk) / window.chunk)

    def count(self, stream: Random, step: int) -> int:
        return self.chunks if isinstance(self.chunks, int) else self.chunks.draw(stream, step)

    @property
    def span(self) -> tuple[int, int]:
        """The fewest and the most chunks."""
        return (self.chunks, self.chunks) if isinstance(self.chunks, int) else (self.chunks.low, self.chunks.most)

    def check(self, window: HistoryWindow) -> None:
        (fewest, most), scored = self.span, self.scored(window)
        if fewest < scored:
            raise UserError(f"self_rollout.frames={self.frames} needs self_rollout.chunks={scored} or more")
        if self.last_chunk_only and not 1 < scored < most:
            raise UserError(
                "self_rollout.last_chunk_only needs frames of more than one chunk, and more chunks than that"
            )
        if self.skip_first and most < 3:
            raise UserError("self_rollout.skip_first has no effect on fewer than 3 chunks; raise chunks, or remove it")

    def __call__(
        self, simulate: Callable[[History, int], Simulated], window: HistoryWindow, like: Tensor, count: int
    ) -> Sequence[Simulated]:
        """Roll out from empty history, which is not detached, and return the scored chunks."""
        scored, history, chunks = self.scored(window), window.empty(like), []
        first_graph = count - (1 if self.last_chunk_only and count > scored else scored)
        for k in range(count):
            with torch.set_grad_enabled(torch.is_grad_enabled() and k >= first_graph):
                chunks.append(simulate(history, k))
            chunk = chunks[-1].chunk
            history = window.advance(history, chunk, chunk[:, :, :1] if k <= self.skip_first else None)
        # A chunk without gradient has no part in the consistency term.
        idle = [
            each._replace(consistency_sum=each.consistency_sum * 0, consistency_count=each.consistency_count * 0)
            for each in chunks[count - scored : first_graph]
        ]
        return idle + chunks[first_graph:]
