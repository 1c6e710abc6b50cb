"""The multi-task data module, in which each task has its own endless stream of examples."""

import logging
import math
import random
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_video.core.batches import ClipFormat
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError, about
from lightning_video.core.option import Count, Whole, described
from lightning_video.core.signals import leave_signals_to_parent
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.learner import Learner
from lightning_video.datasets.order import Deck, validation_indices
from lightning_video.media.video_in import DEFAULT_FPS
from lightning_video.methods.perceiver.batches import TEXT_KINDS, Examples, TaskBatch
from lightning_video.methods.perceiver.data.items import Item, Items
from lightning_video.methods.perceiver.data.order import MicroBatch, Mix, StepPlan, StepSampler, TaskOrder
from lightning_video.methods.perceiver.data.tasks import Task
from lightning_video.methods.perceiver.views import imagenet_normalise, random_square, squares

MAX_TRIES = 10  # unreadable training files in a row before the run stops

log = logging.getLogger(__name__)


class Batches(Dataset[TaskBatch]):
    """Builds the batch that a `StepPlan` describes."""

    def __init__(self, tasks: dict[str, Task], items: dict[str, Items], size: int, seed: int) -> None:
        self.names, self.tasks, self.items, self.size, self.seed = list(tasks), tasks, items, size, seed
        self.decks = {name: Deck(range(len(items[name].training)), seed_of(seed, name)) for name in tasks}

    def _augmented(self, name: str, item: Item, index: int) -> Tensor | None:
        if item.visual is None:
            return None
        rng = random.Random(seed_of(self.seed, name, "view", index))
        video, items = self.tasks[name].video, self.items[name]
        numbers = video.drawn(*item.visual.span(), rng) if video else [0]
        frames = item.visual.frames(numbers, round(self.size * rng.uniform(*items.zoom)))
        return random_square(frames, self.size, items.flip, rng)[None]

    def _training_example(self, name: str, index: int) -> tuple[Item, Tensor | None]:
        """Load a training example. An unreadable file is replaced with the next, so that it does not end a long run."""
        items = self.items[name].training
        number = self.decks[name].at(index)
        for attempt in range(MAX_TRIES):
            try:
                return (item := items[(number + attempt) % len(items)]), self._augmented(name, item, index)
            except UserError as error:
                log.warning("Task %s passes over an example: %s", name, failure := error)
        raise UserError(f"data.tasks.{name}: {MAX_TRIES} examples in a row cannot be read. {failure}")

    def _validation_example(self, name: str, index: int) -> tuple[Item, Tensor | None]:
        items, task = self.items[name].validation, self.tasks[name]
        if (item := items[index % len(items)]).visual is None:
            return item, None
        with about(f"data.tasks.{name}"):
            views = task.video.evaluated(*item.visual.span()) if task.video else [[0]]
            frames = item.visual.frames([number for view in views for number in view], self.size)
        crops = squares(frames, self.size, 3 if task.three_crops else 1)
        return item, crops.unflatten(2, (len(views), -1)).transpose(1, 2).flatten(0, 1)

    def _examples(self, micro_batch: MicroBatch, training: bool) -> Examples:
        name = self.names[micro_batch.task]
        load = self._training_example if training else self._validation_example
        items, views = zip(*(load(name, index) for index in micro_batch.indices), strict=True)
        pixels = None if views[0] is None else torch.stack(views)
        if pixels is not None and self.tasks[name].video is None:
            pixels = imagenet_normalise(pixels)
        scores = None
        if count := len(self.items[name].targets):
            scores = torch.zeros(len(items), count)
            for row, item in enumerate(items):
                for column, score in item.scores.items():
                    scores[row, column] = score
        running = tuple(self.names[task] for task in micro_batch.running)
        texts = [item.texts for item in items]
        return Examples(name, torch.tensor(micro_batch.indices), pixels, texts, scores, running, micro_batch.share)

    def __getitem__(self, plan: StepPlan) -> TaskBatch:
        parts = [self._examples(micro_batch, plan.training) for micro_batch in plan.micro_batches]
        index = torch.tensor(plan.indices)
        valid = torch.ones_like(index).bool() if plan.training else index < len(self.items[parts[0].task].validation)
        return TaskBatch(parts, index, valid)


def _identity(batch: Any) -> Any:
    return batch


class TaskData(RegimeData):
    """Base class of multi-task data. Subclasses set `tasks`, and override `items` if the tasks have no sources."""

    tasks: dict[str, Task]

    def __init__(self, mix: Mix, batch_size: int, validation_batch_size: int, workers: int) -> None:
        super().__init__(batch_size, validation_batch_size, workers)
        self.mix = mix

    def fit(self, size: int, frames: int) -> None:
        """Take the encoder's frame size and frame limit. The regime calls this before `check`."""
        self.size = size

    @cached_property
    def items(self) -> dict[str, Items]:
        found = {}
        for name, task in self.tasks.items():
            with about(f"data.tasks.{name}"):
                found[name] = task.items()
        return found

    @property
    def trained(self) -> dict[str, Task]:
        return {name: task for name, task in self.tasks.items() if task.sampling_weight}

    def targets(self) -> dict[str, Sequence[Sequence[str]]]:
        """The classes or answers of the tasks that have some. This reads, and so checks, the annotation files."""
        return {name: items.targets for name, items in self.items.items() if items.targets}

    def gap(self) -> float | None:
        """The stride of a view, in frames of a typical clip; None unless all tasks share one."""
        return None

    def check(self) -> ClipFormat:
        return ClipFormat(self.size, self.size, DEFAULT_FPS)

    def _sizes(self) -> list[int]:
        return [task.batch_size or self.batch_size for task in self.trained.values()]

    def datasets(self, regime: Learner) -> tuple[Batches, Batches]:
        if not any(items.validation for items in self.items.values()):
            log.warning("Nothing is held out, so nothing is validated.")
        trainer, weights = regime.trainer, [task.sampling_weight for task in self.trained.values()]
        self.order = TaskOrder(
            self.mix, weights, self._sizes(), regime.seed, trainer.world_size, regime.accumulate, trainer.num_devices
        )
        if self.mix == "uniform" and trainer.training and trainer.num_devices < len(weights):
            raise UserError(
                f"data.mix=uniform gives each rank of a node one task, so {trainer.num_devices} cannot train "
                f"{len(weights)}; use data.mix=uniformv2"
            )
        return Batches(self.trained, self.items, self.size, regime.seed), Batches(self.tasks, self.items, self.size, 0)

    def _loader(self, samples: Dataset[Any], indices: Any) -> DataLoader[Any]:
        workers: dict[str, Any] = {"num_workers": self.workers, "worker_init_fn": leave_signals_to_parent}
        return DataLoader(samples, None, sampler=indices, collate_fn=_identity, generator=torch.Generator(), **workers)

    def epoch_steps(self, batch: int) -> int:
        """As many batches as all the tasks' examples fill. The tasks share them by their weights."""
        sizes = zip(self.trained, self._sizes(), strict=True)
        batches = sum(math.ceil(len(self.items[name].training) / size) for name, size in sizes)
        return math.ceil(batches * self.batch_size / batch)

    def training_indices(self, trainer: Trainer, step: Callable[[], int]) -> StepSampler:
        return StepSampler(self.order, self.step_size, trainer.global_rank, step)

    def validation_indices(self, trainer: Trainer) -> list[StepPlan]:
        """The preview comes from the first batch, so captioning goes first, and text last."""
        tasks, plans = list(self.tasks.items()), []
        for index, (name, task) in sorted(enumerate(tasks), key=lambda each: _preview_priority(each[1][1])):
            count, size = len(self.items[name].validation), task.validation_batch_size or self.validation_batch_size
            for indices in validation_indices(count, size, trainer.global_rank, trainer.world_size):
                plans.append(StepPlan([MicroBatch(index, range(indices[0], indices[-1] + 1))], indices, training=False))
        return plans

    def _shape(self) -> dict[str, Any]:
        return {
            "examples": [len(self.items[name].training) for name in self.trained],
            "batches": self._sizes(),
            "ranks": self.order.ranks,
        }

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._shape()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for key, now in self._shape().items():
            if state_dict[key] != now:
                log.warning(
                    "The tasks' %s were %s and are now %s, so the order of examples changes.", key, state_dict[key], now
                )


def _preview_priority(task: Task) -> tuple[bool, bool, bool]:
    return task.kind in TEXT_KINDS, task.video is None, task.kind != "caption"


class TaskMix(TaskData):
    """Named tasks, of which each batch holds one.

    Args:
        tasks: The tasks by name. None turns one off.
        mix: How a batch gets its task. `weighted`: drawn by sampling weight, on each rank by itself. `sync`: the same
            draw on all ranks. `micro_batch`: one after the other. `uniform`: each rank of a node keeps one task.
            `uniformv2`: one after the other, with each rank one further on.
        batch_size: The batch size on each rank, for tasks that do not set their own.
    """

    @described
    def __init__(
        self,
        *,
        tasks: dict[str, Task | None],
        mix: Mix = "weighted",
        batch_size: Count = 32,
        validation_batch_size: Count = 128,
        workers: Whole = 0,
    ) -> None:
        super().__init__(mix, batch_size, validation_batch_size, workers)
        self.tasks = {name: task for name, task in tasks.items() if task is not None}
        for name in self.tasks:
            if not re.fullmatch(r"[A-Za-z]\w*", name):
                raise UserError(f"tasks: '{name}' cannot begin the name of a score; use letters, digits and _")
        if not self.trained:
            raise UserError("tasks has none that trains; give one a sampling_weight above 0")
