"""The deterministic schedule of which task, and which of its examples, each micro-batch of each rank holds."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from lightning_video.core.draws import seed_of

Mix = Literal["weighted", "sync", "turn", "uniform", "uniformv2"]
SHARED_MIXES = ("sync", "turn")  # the mixes under which all ranks are on the same task


class MicroBatch(NamedTuple):
    task: int
    indices: range  # indices into the task's stream
    running: tuple[int, ...] = ()  # the task of each rank
    share: float = 1.0  # the share of the step's batches that are of this task


class StepPlan(NamedTuple):
    """The micro-batches of one step on one rank. The sampler yields these, and the dataset loads them."""

    micro_batches: list[MicroBatch]
    indices: Sequence[int]
    training: bool


class TaskOrder(NamedTuple):
    mix: Mix
    weights: Sequence[float]
    sizes: Sequence[int]  # each task's batch size
    seed: int
    ranks: int = 1
    accumulate: int = 1
    node_size: int = 1  # ranks on a node

    def tasks(self, step: int) -> list[list[int]]:
        """The task of each `[rank][micro-batch]`. Under `weighted`, ranks and micro-batches are interchangeable."""
        count, per_rank = len(self.weights), self.accumulate
        if self.mix in ("weighted", "sync"):
            drawn = random.Random(seed_of(self.seed, "tasks", step)).choices(
                range(count), self.weights, k=per_rank * self.ranks if self.mix == "weighted" else per_rank
            )
            return [
                drawn[rank * per_rank : (rank + 1) * per_rank] if self.mix == "weighted" else drawn
                for rank in range(self.ranks)
            ]
        if self.mix == "uniform":
            return [[rank % self.node_size % count] * per_rank for rank in range(self.ranks)]
        shifts = [rank * (self.mix == "uniformv2") for rank in range(self.ranks)]
        return [[(step * per_rank + batch + shift) % count for batch in range(per_rank)] for shift in shifts]

    def micro_batches(self, rank: int, first_step: int) -> Iterator[list[MicroBatch]]:
        taken = [0] * len(self.sizes)
        for step in itertools.count():
            tasks, own = self.tasks(step), []
            flat = list(itertools.chain(*tasks))
            for slot, task in enumerate(flat):
                if step >= first_step and slot // self.accumulate == rank:
                    running = tuple(row[slot % self.accumulate] for row in tasks)
                    indices = range(taken[task], taken[task] + self.sizes[task])
                    own.append(MicroBatch(task, indices, running, flat.count(task) / len(flat)))
                taken[task] += self.sizes[task]
            if own:
                yield own


class StepSampler:
    """An endless sampler of this rank's plans, starting at the trainer's current step."""

    def __init__(self, order: TaskOrder, size: int, rank: int, step: Callable[[], int]) -> None:
        self.order, self.size, self.rank, self.step = order, size, rank, step

    def __iter__(self) -> Iterator[StepPlan]:
        for step, micro_batches in enumerate(self.order.micro_batches(self.rank, self.step()), self.step()):
            first = (step * self.order.ranks + self.rank) * self.size
            yield StepPlan(micro_batches, range(first, first + self.size), training=True)
