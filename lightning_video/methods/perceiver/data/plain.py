"""Retrieval and captioning on captioned clips from a loader that is not ours."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError
from lightning_video.datasets.order import parts_of
from lightning_video.datasets.plain import Plain, Row
from lightning_video.methods.perceiver.batches import TaskBatch
from lightning_video.methods.perceiver.data.folder import captioned_tasks
from lightning_video.methods.perceiver.data.items import Item, Items
from lightning_video.methods.perceiver.data.mix import Batches, TaskData
from lightning_video.methods.perceiver.data.order import MicroBatch, StepPlan, TaskOrder
from lightning_video.methods.perceiver.views import Frames, with_short_side


class _InMemory(NamedTuple):
    video: Tensor
    fps: float

    def span(self) -> tuple[int, float]:
        return len(self.video), self.fps

    def frames(self, numbers: Sequence[int], side: int) -> Tensor:
        return with_short_side(self.video[list(numbers)].movedim(-1, 0) / 127.5 - 1, side)


class PlainTasks(Plain, TaskData):
    """The two tasks take turns in training, and both score every held-out batch."""

    def begin(self, row: Row) -> None:
        self.mix = "turn"

    def fit(self, size: int, frames: int) -> None:
        super().fit(size, frames)
        self._video = Frames(count=frames)
        self.tasks = captioned_tasks(self._video)

    def targets(self) -> dict[str, Sequence[Sequence[str]]]:
        return {}

    def gap(self) -> float:
        return self._video.gap(self.fps)

    def read(self, row: Row) -> Row:
        if "caption" not in row:
            raise UserError("it has no caption")
        return super().read(row)

    def build_batch(self, rows: list[Row], sample_indices: list[int], training: bool) -> TaskBatch:
        regime, count = self.regime, len(rows)
        items = [Item(_InMemory(row["video"], self.fps), (row["caption"],)) for row in rows]
        own = dict.fromkeys(self.tasks, Items(items, items))
        batches = Batches(self.tasks, own, self.size, seed_of(regime.seed, sample_indices[0]))
        if not training:
            return batches[StepPlan([MicroBatch(task, range(count)) for task in (0, 1)], range(count), False)]
        parts = [range(count)[part] for part in parts_of(count, regime.accumulate)]
        (tasks,) = TaskOrder(self.mix, (1, 1), (), 0, accumulate=len(parts)).tasks(regime.trainer.global_step)
        plan = [
            MicroBatch(task, part, (task,) * regime.trainer.world_size, tasks.count(task) / len(tasks))
            for task, part in zip(tasks, parts, strict=True)
        ]
        batch = batches[StepPlan(plan, sample_indices, True)]
        return batch._replace(
            parts=[part._replace(sample_index=batch.sample_index[part.sample_index]) for part in batch.parts]
        )
