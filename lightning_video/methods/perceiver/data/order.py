"""Which task each batch of each rank holds, and where in that task's stream it lies. A resume repeats it."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from lightning_video.core.draws import seed_of

Mix = Literal["weighted", "sync", "turn", "uniform", "uniformv2"]
SHARED_MIXES = ("sync", "turn")  # under which all ranks are on the same task


class Turn(NamedTuple):
    task: int
    places: range  # in the task's stream
    running: tuple[int, ...] = ()  # the task of each rank
    share: float = 1.0  # of the step's batches, those of this task


class Order(NamedTuple):
    """What a loader is asked for: a step's batches on one rank."""

    turns: list[Turn]
    places: Sequence[int]
    training: bool


class TaskOrder(NamedTuple):
    mix: Mix
    weights: Sequence[float]
    sizes: Sequence[int]  # of each task's batch
    seed: int
    ranks: int = 1
    accumulate: int = 1
    node_size: int = 1  # ranks on a node

    def tasks(self, step: int) -> list[list[int]]:
        """By rank, then by batch. Under `weighted`, ranks and accumulated batches are interchangeable."""
        count, each = len(self.weights), self.accumulate
        if self.mix in ("weighted", "sync"):
            drawn = random.Random(seed_of(self.seed, "tasks", step)).choices(
                range(count), self.weights, k=each * self.ranks if self.mix == "weighted" else each
            )
            return [
                drawn[rank * each : (rank + 1) * each] if self.mix == "weighted" else drawn
                for rank in range(self.ranks)
            ]
        if self.mix == "uniform":
            return [[rank % self.node_size % count] * each for rank in range(self.ranks)]
        shifts = [rank * (self.mix == "uniformv2") for rank in range(self.ranks)]
        return [[(step * each + batch + shift) % count for batch in range(each)] for shift in shifts]

    def turns(self, rank: int, first_step: int) -> Iterator[list[Turn]]:
        taken = [0] * len(self.sizes)
        for step in itertools.count():
            tasks, own = self.tasks(step), []
            flat = list(itertools.chain(*tasks))
            for slot, task in enumerate(flat):
                if step >= first_step and slot // self.accumulate == rank:
                    running = tuple(row[slot % self.accumulate] for row in tasks)
                    own.append(
                        Turn(
                            task,
                            range(taken[task], taken[task] + self.sizes[task]),
                            running,
                            flat.count(task) / len(flat),
                        )
                    )
                taken[task] += self.sizes[task]
            if own:
                yield own


class TrainingOrders:
    """This rank's orders, without end, from the step that the trainer is at."""

    def __init__(self, order: TaskOrder, size: int, rank: int, step: Callable[[], int]) -> None:
        self.order, self.size, self.rank, self.step = order, size, rank, step

    def __iter__(self) -> Iterator[Order]:
        for step, turns in enumerate(self.order.turns(self.rank, self.step()), self.step()):
            first = (step * self.order.ranks + self.rank) * self.size
            yield Order(turns, range(first, first + self.size), training=True)
