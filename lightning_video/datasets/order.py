"""Mapping each sample index of a run to an item. It depends only on the seed and step, so a resume repeats it."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

from lightning_video.core.draws import seed_of

MIXED_STEPS = 16  # source turns are shuffled within this many steps, so that they cannot align with a role's period


def _shuffled(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(seed_of(seed, "epoch", epoch)).sample(range(count), count)


_epoch = functools.lru_cache(maxsize=4)(_shuffled)


def item_at(sample_index: int, count: int, seed: int) -> int:
    """Return the item at a sample index. Each epoch of `count` indices visits every item once, shuffled anew."""
    return _epoch(seed, sample_index // count, count)[sample_index % count]


class Deck:
    """`item_at` for one bucket. It keeps its own shuffle, which other buckets would push out of a shared cache."""

    def __init__(self, items: Sequence[int], seed: int) -> None:
        self.items, self.seed, self._epoch, self._order = items, seed, -1, list[int]()

    def at(self, sample_index: int) -> int:
        epoch, index = divmod(sample_index, len(self.items))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, _shuffled(self.seed, epoch, len(self.items))
        return self.items[self._order[index]]


class _Source:
    """One source's order. An epoch gives each bucket as many whole batches as it needs to show all its items."""

    def __init__(self, buckets: Sequence[Sequence[int]], batch: int, seed: int) -> None:
        self.decks = [Deck(items, seed_of(seed, "bucket", n) if n else seed) for n, items in enumerate(buckets)]
        self.batches = [math.ceil(len(items) / batch) for items in buckets]
        self.batch, self.seed, self._epoch, self._turns = batch, seed, -1, list[tuple[int, int]]()

    def at(self, step: int, offset: int) -> int:
        epoch, index = divmod(step, sum(self.batches))
        if epoch != self._epoch:
            buckets = [bucket for bucket, count in enumerate(self.batches) for _ in range(count)]
            random.Random(seed_of(self.seed, "buckets", epoch)).shuffle(buckets)
            visits = [itertools.count(epoch * count) for count in self.batches]
            self._epoch, self._turns = epoch, [(bucket, next(visits[bucket])) for bucket in buckets]
        bucket, visit = self._turns[index]
        return self.decks[bucket].at(visit * self.batch + offset)


class Mixture:
    """Maps sample indices to items, such that each global batch comes from one bucket of one source.

    Args:
        sources: For each source, the items of each of its buckets.
        weights: Each source's share of the steps is in proportion to its weight.
        batch: The size of the global batch.
    """

    def __init__(
        self, sources: Sequence[Sequence[Sequence[int]]], weights: Sequence[float], batch: int, seed: int
    ) -> None:
        self.sources = [
            _Source(each, batch, seed_of(seed, "source", n) if n else seed) for n, each in enumerate(sources)
        ]
        self.shares = [Fraction(weight) / sum(map(Fraction, weights[n:])) for n, weight in enumerate(weights)]
        self.batch, self.seed = batch, seed

    @property
    def steps(self) -> int:
        """The steps in an epoch: enough for a single source to show each item. Several share them by weight."""
        return sum(sum(source.batches) for source in self.sources)

    def at(self, sample_index: int) -> int:
        step, offset = divmod(sample_index, self.batch)
        if len(self.sources) > 1:
            step += item_at(step, MIXED_STEPS, seed_of(self.seed, "sources")) - step % MIXED_STEPS
        for source, share in zip(self.sources[:-1], self.shares, strict=False):  # shares of the steps still left
            taken, then = (math.floor(n * share + Fraction(1, 2)) for n in (step, step + 1))
            if then > taken:
                return source.at(taken, offset)
            step -= taken
        return self.sources[-1].at(step, offset)


class TrainingIndices:
    """Yields this rank's sample indices in each global batch, without end, from the trainer's current step."""

    def __init__(self, size: int, rank: int, ranks: int, step: Callable[[], int]) -> None:
        self.size, self.rank, self.ranks, self.step = size, rank, ranks, step

    def __iter__(self) -> Iterator[list[int]]:
        for step in itertools.count(self.step()):
            first = (step * self.ranks + self.rank) * self.size
            yield list(range(first, first + self.size))


def parts_of(count: int, parts: int) -> list[slice]:
    """Split a step's samples into at most `parts` micro-batches."""
    size = math.ceil(count / parts)
    return [slice(start, start + size) for start in range(0, count, size)]


def validation_indices(count: int, size: int, rank: int, ranks: int) -> list[list[int]]:
    """Return this rank's batches of indices. Those from `count` on are padding, to give all ranks as many."""
    each, batches = math.ceil(count / ranks), []
    for start in range(0, each, size):
        length = min(size, each - start)
        first = start * ranks + rank * length
        batches.append(list(range(first, first + length)))
    return batches


def bucketed_indices(counts: Sequence[int], size: int, rank: int, ranks: int) -> list[list[int]]:
    """Batch consecutive buckets separately. Modulo the total, a padding index lies in its own bucket."""
    total, batches = sum(counts), []
    for first, count in zip(itertools.accumulate(counts, initial=0), counts, strict=False):
        for indices in validation_indices(count, size, rank, ranks):
            batches.append([first + index % count + total * (index // count) for index in indices])
    return batches
