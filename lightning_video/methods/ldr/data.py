"""Clips of moving balls with their true positions: simulated as they are needed, or read from PhyWorld's files."""

import bisect
import itertools
import logging
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_video.core.batches import ClipFormat
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError, about
from lightning_video.core.option import Count, Location, Probability, Whole, described, option
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.learner import Learner
from lightning_video.datasets.order import item_at
from lightning_video.methods.ldr.phyworld import PLAYBACK_FPS, TASKS, PhysicsBatch, Task, Truth, resized
from lightning_video.methods.ldr.phyworld_file import Entry, PhyWorldFile, read_split, shard_name
from lightning_video.methods.ldr.simulator import draw_scene, paint, simulate

log = logging.getLogger(__name__)

Clip = tuple[Tensor, Truth]  # uint8 [T, H, W, 3], at any size


class HeldOut(NamedTuple):
    read: Callable[[], Clip]
    in_distribution: bool


def _sample(clip: Clip, size: int, in_distribution: bool, index: int, valid: bool = True) -> PhysicsBatch:
    return PhysicsBatch(resized(clip[0], size), clip[1], *map(torch.tensor, (in_distribution, index, valid)))


def _recoloured(frames: Tensor, rng: random.Random) -> Tensor:
    """Give the red and the blue ball other colours, each with a dark channel, so that it stands out from white."""
    inks = torch.tensor([rng.sample([rng.uniform(0.7, 1), rng.random(), rng.random()], 3) for _ in range(2)])
    return (255 - (255.0 - frames[..., [2, 0]]) @ inks).clamp(min=0).round().byte()


class _TrainingSet(Dataset[PhysicsBatch]):
    def __init__(self, read: Callable[[int], Clip], size: int, mirror: float, recolour: float, seed: int) -> None:
        self.read, self.size, self.mirror, self.recolour, self.seed = read, size, mirror, recolour, seed

    def __getitem__(self, index: int) -> PhysicsBatch:
        sample = _sample(self.read(index), self.size, True, index)
        if (rng := random.Random(seed_of(self.seed, "colour", index))).random() < self.recolour:
            sample = sample._replace(frames=_recoloured(sample.frames, rng))
        if random.Random(seed_of(self.seed, "mirror", index)).random() < self.mirror:
            return sample._replace(frames=sample.frames.flip(2), truth=sample.truth.mirrored())
        return sample


class _ValidationSet(Dataset[PhysicsBatch]):
    def __init__(self, clips: Sequence[HeldOut], size: int) -> None:
        self.clips, self.size = clips, size

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> PhysicsBatch:
        read, in_distribution = self.clips[index % len(self)]
        return _sample(read(), self.size, in_distribution, index, index < len(self))


class PhysicsData(RegimeData):
    """Base class of the physics data modules. Subclasses implement `clips`, and `check_clips` if they read files."""

    tasks: Sequence[Task]
    recolour = 0.0

    def __init__(self, size: int, mirror: float, batch_size: int, validation_batch_size: int, workers: int) -> None:
        super().__init__(batch_size, validation_batch_size, workers)
        self.size, self.mirror = size, mirror

    def check(self) -> ClipFormat:
        return ClipFormat(self.size, self.size, PLAYBACK_FPS)

    def check_clips(self, frames: int) -> None:
        """Refuse a source that cannot give clips of this length."""

    def clips(self, frames: int, seed: int) -> tuple[Callable[[int], Clip], list[list[HeldOut]]]:
        """Return a reader of training clips by index, and the held-out clips grouped by task and distribution."""
        raise NotImplementedError

    def datasets(self, regime: Learner) -> tuple[Dataset[Any], Dataset[Any]]:
        read, groups = self.clips(regime.needs(self).frames, regime.seed)
        mixed = [clip for row in itertools.zip_longest(*groups) for clip in row if clip]  # so previews show each task
        return _TrainingSet(read, self.size, self.mirror, self.recolour, regime.seed), _ValidationSet(mixed, self.size)


def _simulated(task: Task, in_distribution: bool, frames: int, *key: int | str) -> Clip:
    truth = simulate(draw_scene(task, in_distribution, frames, seed_of(task, in_distribution, *key)), frames)
    return paint(truth), truth


def _simulated_at(tasks: Sequence[Task], frames: int, seed: int, index: int) -> Clip:
    return _simulated(tasks[item_at(index, len(tasks), seed)], True, frames, "training", seed, index)


class SimulatedPhysics(PhysicsData):
    """Simulated clips. Every training clip is a new in-distribution scene; held-out clips are the same for every seed.

    Args:
        tasks: One or more of uniform, parabola, collision, bouncing, looming and billiards, which get equal shares.
        size: The height and width of a frame. Scenes are painted at 256 and resized.
        mirror: The share of training clips that are mirrored, and so move leftwards.
        recolour: The share of training clips whose balls get random colours.
        validation_clips: The number of in-distribution clips, and of out-of-distribution clips, for each task.
    """

    @described
    def __init__(
        self,
        *,
        tasks: tuple[Task, ...] = ("uniform",),
        size: Count = 32,
        mirror: Probability = 0.5,
        recolour: Probability = 0.0,
        validation_clips: Count = 64,
        batch_size: Count = 4,
        validation_batch_size: Count = 8,
        workers: Whole = 0,
    ) -> None:
        super().__init__(size, mirror, batch_size, validation_batch_size, workers)
        if not tasks or len(set(tasks)) < len(tasks):
            raise UserError(f"tasks={list(tasks)} must name one or more of {', '.join(TASKS)}, each once")
        self.tasks, self.recolour, self.validation_clips = tasks, recolour, validation_clips

    def clips(self, frames: int, seed: int) -> tuple[Callable[[int], Clip], list[list[HeldOut]]]:
        return partial(_simulated_at, self.tasks, frames, seed), [
            [HeldOut(partial(_simulated, task, inside, frames, n), inside) for n in range(self.validation_clips)]
            for task in self.tasks
            for inside in (True, False)
        ]


@option
class PhyWorldFiles:
    """The PhyWorld files of one task."""

    path: Location  # the HDF5 file to train on
    split_path: Location | None = None  # the clips to validate on; without it there is no validation
    validation_path: Location | None = None  # the file that the split refers to; `path` by default
    shards: tuple[str | Whole, ...] | None = None  # this task's shards, where files hold several tasks

    def __post_init__(self) -> None:
        if self.validation_path is not None and self.split_path is None:
            raise UserError("validation_path needs a split_path, which says which clips are in distribution")
        if self.shards == ():
            raise UserError("shards=[] leaves no clip; name some, or remove it")


class _Shard(NamedTuple):
    file: PhyWorldFile
    task: Task
    name: str
    rows: np.ndarray  # the rows that are not held out


class _ShuffledReader:
    def __init__(self, shards: Sequence[_Shard], frames: int, seed: int) -> None:
        self.shards, self.frames, self.seed = shards, frames, seed
        self.starts = [0, *itertools.accumulate(len(shard.rows) for shard in shards)]

    def __call__(self, index: int) -> Clip:
        item = item_at(index, self.starts[-1], self.seed)
        shard = bisect.bisect_right(self.starts, item) - 1
        file, task, name, rows = self.shards[shard]
        return file.clip(task, name, int(rows[item - self.starts[shard]]), self.frames)


def _split(task: Task, files: PhyWorldFiles, frames: int, chosen: Sequence[str]) -> list[Entry]:
    if files.split_path is None:
        return []
    file = PhyWorldFile(files.validation_path or files.path)
    entries = [entry for entry in read_split(files.split_path) if not chosen or entry.shard in chosen]
    if not entries:
        raise UserError(f"{files.split_path} lists no clip of the shards {list(chosen)}; give another split")
    counts = file.check(task, frames, sorted({entry.shard for entry in entries} & set(file.shards())))
    for shard, row, _ in entries:
        if row >= counts.get(shard, 0):
            found = f"only {counts[shard]} clips in it" if shard in counts else "no such shard"
            raise UserError(
                f"{files.split_path} names row {row} of shard {shard}, but {file.path} has {found}; "
                "correct the split, or give the file that it belongs to as validation_path"
            )
    return entries


def _shards_and_split(task: Task, files: PhyWorldFiles, frames: int) -> tuple[list[_Shard], list[Entry]]:
    file, chosen = PhyWorldFile(files.path), sorted({shard_name(shard) for shard in files.shards or ()})
    counts, entries = file.check(task, frames, chosen or file.shards()), _split(task, files, frames, chosen)
    held: dict[str, list[int]] = {name: [] for name in counts}
    if files.validation_path is None:
        for entry in entries:
            held[entry.shard].append(entry.row)
    elif PhyWorldFile(files.validation_path).path == file.path:
        log.warning("data.%s: validation_path is the training file, so the scores are not of held-out clips.", task)
    shards = [_Shard(file, task, name, np.setdiff1d(np.arange(count), held[name])) for name, count in counts.items()]
    if not any(len(shard.rows) for shard in shards):
        raise UserError(
            f"{file.path} has no clip to train on besides the {len(entries)} that the split holds out; "
            "give a training file as path, and this one as validation_path"
        )
    return shards, entries


class PhyWorld(PhysicsData):
    """HDF5 files in PhyWorld's layout, each under the name of its task. Several tasks train jointly.

    Args:
        size: The height and width of a frame.
        mirror: The share of training clips that are mirrored.
        validation_clips: The most in-distribution clips, and out-of-distribution clips, of each split; None for all.
    """

    @described
    def __init__(
        self,
        *,
        uniform: PhyWorldFiles | None = None,
        parabola: PhyWorldFiles | None = None,
        collision: PhyWorldFiles | None = None,
        bouncing: PhyWorldFiles | None = None,
        looming: PhyWorldFiles | None = None,
        billiards: PhyWorldFiles | None = None,
        size: Count = 32,
        mirror: Probability = 0.5,
        validation_clips: Count | None = 64,
        batch_size: Count = 4,
        validation_batch_size: Count = 8,
        workers: Whole = 0,
    ) -> None:
        super().__init__(size, mirror, batch_size, validation_batch_size, workers)
        given = zip(TASKS, (uniform, parabola, collision, bouncing, looming, billiards), strict=True)
        self.files = {task: files for task, files in given if files is not None}
        if not self.files:
            raise UserError(f"no file is named; add +data.<task>.path=<file>, for one or more of {', '.join(TASKS)}")
        self.tasks, self.validation_clips = list(self.files), validation_clips
        self._lists: dict[Task, tuple[list[_Shard], list[Entry]]] = {}

    def check_clips(self, frames: int) -> None:
        for task, files in self.files.items():
            with about(f"data.{task}"):
                self._lists[task] = _shards_and_split(task, files, frames)

    def clips(self, frames: int, seed: int) -> tuple[Callable[[int], Clip], list[list[HeldOut]]]:
        groups = []
        for (task, files), inside in itertools.product(self.files.items(), (True, False)):
            file = PhyWorldFile(files.validation_path or files.path)
            entries = [entry for entry in self._lists[task][1] if entry.in_distribution == inside]
            reads = (partial(file.clip, task, shard, row, frames) for shard, row, _ in entries[: self.validation_clips])
            groups.append([HeldOut(read, inside) for read in reads])
        return _ShuffledReader([shard for shards, _ in self._lists.values() for shard in shards], frames, seed), groups

    def epoch_steps(self, batch: int) -> int:
        return math.ceil(sum(len(shard.rows) for shards, _ in self._lists.values() for shard in shards) / batch)
