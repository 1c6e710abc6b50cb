"""How ranks share the batches, and the work of filling the cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import torch
from tqdm.auto import tqdm

ROUND = 64  # items for each rank between barriers, so that no rank waits long enough to time out

T = TypeVar("T")


def progress(work: Iterable[T], label: str, total: int | None = None, shown: bool = True) -> Iterator[T]:
    yield from tqdm(work, label, total, delay=2, mininterval=1, leave=False, disable=not shown)


class Replicas(NamedTuple):
    """The sets of ranks that read different batches. Each is one rank, or the ranks that split a sample's tokens."""

    own: int = 0
    size: int = 1

    @classmethod
    def of(cls, trainer: Any) -> Self:
        given = getattr(trainer, "distributed_sampler_kwargs", None)
        return cls(given["rank"], given["num_replicas"]) if given else cls()


class Ranks(NamedTuple):
    own: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")
    meet: Callable[[], None] = lambda: None

    @classmethod
    def of(cls, strategy: Any) -> Self:
        return cls(strategy.global_rank, getattr(strategy, "world_size", 1), strategy.root_device, strategy.barrier)

    def share(self, work: Sequence[T], label: str) -> Iterator[T]:
        """Yield this rank's part of `work`, or nothing on one rank. Callers then read all of it from the cache."""
        if self.size > 1:
            for start in progress(range(0, len(work), ROUND * self.size), label, shown=not self.own):
                yield from work[start + self.own : start + ROUND * self.size : self.size]
                self.meet()
