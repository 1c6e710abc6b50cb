"""The data module of the understanding regime: several tasks, each with an endless stream of its own."""

import logging
import random
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_video.core.batches import ClipFormat
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError, about
from lightning_video.core.option import Count, Whole, described
from lightning_video.core.signals import leave_signals_to_parent
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.order import Deck, validation_places
from lightning_video.media.video_in import DEFAULT_FPS
from lightning_video.methods.perceiver.batches import TEXT_KINDS, Examples, TaskBatch
from lightning_video.methods.perceiver.data.items import Item, Items
from lightning_video.methods.perceiver.data.order import Mix, Order, TaskOrder, TrainingOrders, Turn
from lightning_video.methods.perceiver.data.tasks import Task
from lightning_video.methods.perceiver.views import as_image, random_square, squares

MOST_TRIES = 10  # unreadable training files in a row before the run stops

log = logging.getLogger(__name__)


class Batches(Dataset[TaskBatch]):
    """Makes the batch that an `Order` describes."""

    def __init__(self, tasks: dict[str, Task], items: dict[str, Items], size: int, seed: int) -> None:
        self.names, self.tasks, self.items, self.size, self.seed = list(tasks), tasks, items, size, seed
        self.decks = {name: Deck(range(len(items[name].training)), seed_of(seed, name)) for name in tasks}

    def _augmented(self, name: str, item: Item, place: int) -> Tensor | None:
        if item.visual is None:
            return None
        stream, video, items = (
            random.Random(seed_of(self.seed, name, "view", place)),
            self.tasks[name].video,
            self.items[name],
        )
        numbers = video.drawn(*item.visual.span(), stream) if video else [0]
        frames = item.visual.frames(numbers, round(self.size * stream.uniform(*items.zoom)))
        return random_square(frames, self.size, items.flip, stream)[None]

    def _trained(self, name: str, place: int) -> tuple[Item, Tensor | None]:
        """A file that cannot be read gives way to another, so that it does not end a long run."""
        items = self.items[name].training
        number = self.decks[name].at(place)
        for attempt in range(MOST_TRIES):
            try:
                return (item := items[(number + attempt) % len(items)]), self._augmented(name, item, place)
            except UserError as error:
                log.warning("Task %s passes over an example: %s", name, failure := error)
        raise UserError(f"data.tasks.{name}: {MOST_TRIES} examples in a row cannot be read. {failure}")

    def _evaluated(self, name: str, place: int) -> tuple[Item, Tensor | None]:
        items, task = self.items[name].validation, self.tasks[name]
        if (item := items[place % len(items)]).visual is None:
            return item, None
        with about(f"data.tasks.{name}"):
            views = task.video.evaluated(*item.visual.span()) if task.video else [[0]]
            frames = item.visual.frames([number for view in views for number in view], self.size)
        crops = squares(frames, self.size, 3 if task.three_crops else 1)
        return item, crops.unflatten(2, (len(views), -1)).transpose(1, 2).flatten(0, 1)

    def _examples(self, turn: Turn, training: bool) -> Examples:
        name = self.names[turn.task]
        items, views = zip(
            *((self._trained if training else self._evaluated)(name, p) for p in turn.places), strict=True
        )
        pixels = None if views[0] is None else torch.stack(views)
        if pixels is not None and self.tasks[name].video is None:
            pixels = as_image(pixels)
        scores = None
        if count := len(self.items[name].targets):
            scores = torch.zeros(len(items), count)
            for row, item in enumerate(items):
                for column, score in item.scores.items():
                    scores[row, column] = score
        running = tuple(self.names[task] for task in turn.running)
        return Examples(
            name, torch.tensor(turn.places), pixels, [item.texts for item in items], scores, running, turn.share
        )

    def __getitem__(self, order: Order) -> TaskBatch:
        parts, place = [self._examples(turn, order.training) for turn in order.turns], torch.tensor(order.places)
        real = torch.ones_like(place).bool() if order.training else place < len(self.items[parts[0].task].validation)
        return TaskBatch(parts, place, real)


def _as_it_is(batch: Any) -> Any:
    return batch


class TaskData(RegimeData):
    """A subclass supplies `tasks`, and `items` unless they have sources of their own."""

    tasks: dict[str, Task]

    def __init__(self, mix: Mix, batch_size: int, validation_batch_size: int, workers: int) -> None:
        super().__init__(batch_size, validation_batch_size, workers)
        self.mix = mix

    def fit(self, size: int, frames: int) -> None:
        """The regime tells its encoder's side and most frames, before `check`."""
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
        """How many of a usual clip's frames lie from one frame of a view to the next, if all tasks share that."""
        return None

    def check(self) -> ClipFormat:
        return ClipFormat(self.size, self.size, DEFAULT_FPS)

    def _sizes(self) -> list[int]:
        return [task.batch_size or self.batch_size for task in self.trained.values()]

    def datasets(self, regime: Any) -> tuple[Batches, Batches]:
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

    def _loader(self, samples: Dataset[Any], places: Any) -> DataLoader[Any]:
        workers: dict[str, Any] = {"num_workers": self.workers, "worker_init_fn": leave_signals_to_parent}
        return DataLoader(samples, None, sampler=places, collate_fn=_as_it_is, generator=torch.Generator(), **workers)

    def train_dataloader(self) -> DataLoader[Any]:
        trainer = self.trainer
        assert trainer is not None
        return self._loader(
            self._training,
            TrainingOrders(self.order, self._step_size, trainer.global_rank, lambda: trainer.global_step),
        )

    def val_dataloader(self) -> DataLoader[Any]:
        """The preview comes from the first batch, so captioning goes first, and text last."""
        trainer, tasks, orders = self.trainer, list(self.tasks.items()), []
        assert trainer is not None
        for index, (name, task) in sorted(enumerate(tasks), key=lambda each: _interest(each[1][1])):
            count, size = len(self.items[name].validation), task.validation_batch_size or self.validation_batch_size
            for places in validation_places(count, size, trainer.global_rank, trainer.world_size):
                orders.append(Order([Turn(index, range(places[0], places[-1] + 1))], places, training=False))
        return self._loader(self._validation, orders)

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


def _interest(task: Task) -> tuple[bool, bool, bool]:
    return task.kind in TEXT_KINDS, task.video is None, task.kind != "caption"


class TaskMix(TaskData):
    """Named tasks, of which each batch holds one.

    Args:
        tasks: By name. One that is None is off.
        mix: How a batch gets its task. `weighted`: drawn by sampling weight, on each rank by itself. `sync`: the same
            draw on all ranks. `turn`: one after the other. `uniform`: each rank of a node keeps one task.
            `uniformv2`: one after the other, with each rank one further on.
        batch_size: On each rank, for the tasks that name none.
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
