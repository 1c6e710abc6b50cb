"""Which sample fills each place of the run. It depends on the seed and the step alone, so a resume repeats it."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator

from lightning_video.core.draws import seed_of


@functools.lru_cache(maxsize=4)
def _epoch(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(seed_of(seed, "epoch", epoch)).sample(range(count), count)


def item_at(place: int, count: int, seed: int) -> int:
    """Every `count` places visit each item once, in an order of their own."""
    return _epoch(seed, place // count, count)[place % count]


class TrainingPlaces:
    """This rank's places in each global batch, without end, from the step that the trainer is at."""

    def __init__(self, size: int, rank: int, ranks: int, step: Callable[[], int]) -> None:
        self.size, self.rank, self.ranks, self.step = size, rank, ranks, step

    def __iter__(self) -> Iterator[list[int]]:
        for step in itertools.count(self.step()):
            first = (step * self.ranks + self.rank) * self.size
            yield list(range(first, first + self.size))


def validation_places(count: int, size: int, rank: int, ranks: int) -> list[list[int]]:
    """Batches over `count` items. Places from `count` on are padding, which gives every rank the same batches."""
    each, batches = -(-count // ranks), []
    for start in range(0, each, size):
        length = min(size, each - start)
        first = start * ranks + rank * length
        batches.append(list(range(first, first + length)))
    return batches
