"""The base of every data module, with loaders whose order depends only on the seed and the step."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence, Sized
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset

from lightning_video.core.batches import ClipFormat
from lightning_video.core.checkpoint_file import RECORD
from lightning_video.core.run_dir import RunDir
from lightning_video.core.signals import leave_signals_to_parent
from lightning_video.datasets.changes import Line, differences, digest, packed
from lightning_video.datasets.epochs import Epoch, data_step, fit_to_epochs
from lightning_video.datasets.held_files import Frames, SplitRow, Traces, left_to_train, report_unused, scored_in
from lightning_video.datasets.learner import Learner, learner_of
from lightning_video.datasets.order import TrainingIndices, bucketed_indices
from lightning_video.datasets.ranks import Replicas
from lightning_video.datasets.recovery import Batches, collated, recovered

T = TypeVar("T")

log = logging.getLogger(__name__)


class RegimeData(LightningDataModule):
    """The base of every data module. A subclass supplies `check` and `datasets`.

    A dataset's samples carry their `sample_index`, and `valid`. In training the index counts up without end.
    In validation, indices from the dataset's length on are padding: they give any sample, with `valid` false.
    """

    arguments: dict[str, Any]
    past: dict[str, Any] | None = None  # the `state_dict` of the run that is resumed
    comparable = True  # whether the held-out samples are still those of that run
    endless = False  # whether training is one epoch without end, as in `fit`, which counts steps
    step_size = 1  # samples in one update, on each rank
    _used = False
    _held_files: list[Frames] | None = None  # the files that are held out
    _scored: str | None = None  # a digest of the rows that are scored
    _traces = Traces({}, None, b"")
    _has_dropped = False  # whether the scores from before training have been dropped
    _inventory: str | None = None

    def __init__(self, batch_size: int, validation_batch_size: int, workers: int) -> None:
        super().__init__()
        self.batch_size, self.validation_batch_size, self.workers = batch_size, validation_batch_size, workers

    def check(self) -> ClipFormat:
        """Make the checks that need no decoding, and return the format that clips are converted to."""
        raise NotImplementedError

    def datasets(self, regime: Learner) -> tuple[Dataset[Any], Dataset[Any]]:
        """Return the training and the validation dataset. The second must have a length."""
        raise NotImplementedError

    def buckets(self, validation: Any) -> list[int]:
        """Return the sizes of the consecutive groups of validation samples that may share a batch."""
        return [len(validation)]

    def epoch_steps(self, batch: int) -> int | None:
        """Count the global batches of this size in an epoch, or None for endless data. Call it after `datasets`."""
        return math.ceil(len(self._training) / batch) if isinstance(self._training, Sized) else None

    def rate(self) -> float | None:
        """Return the frame rate that a resumed run must keep, if the data has one."""
        return None

    def inventory(self) -> Iterable[Line] | None:
        """List the data's contents, without encoding, so that a resume can detect changes. None if unknown."""
        return None

    @property
    def heeds_splits(self) -> bool:
        """Whether the rows' splits choose the held-out files. A run that began without them keeps its choice."""
        return self.past is None or ("files" in self.past and self.past.get("splits", True))

    def divided(
        self,
        rows: Sequence[SplitRow[T]],
        chosen: Iterable[Frames],
        pick: Callable[[list[SplitRow[T]]], list[SplitRow[T]]],
        identity: Callable[[T], object],
    ) -> tuple[list[T], list[T]]:
        """Split rows into training and scored ones. The held-out files are a resumed run's, or else `chosen`.

        Args:
            pick: Which rows of a held-out file are scored, where none is marked.
            identity: Whatever a row's scores depend on, besides its frames.
        """
        past = self.past or {}
        self._held_files = held = [(file, first, end) for file, first, end in past.get("files", chosen)]
        scored = scored_in(rows, held, pick)
        training = left_to_train(rows, held, scored)
        report_unused(rows, {*training, *scored})
        self._scored = digest([(each.frames, identity(each.row)) for each in scored])
        self.comparable = self._scored == past.get("scored", self._scored)
        return [each.row for each in training], [each.row for each in scored]

    def is_as_before(self, past: dict[str, Any], traces: Traces) -> bool:
        """Whether the held-out files match those of a checkpoint that does not name them. Call after `datasets`."""
        raise NotImplementedError

    def fits_previews(self, count: int) -> bool:
        """Whether the checkpoint's previews can be of this many held-out samples."""
        ranks = Replicas.of(self.trainer).size
        return self._traces.allow_count(count, min(self.validation_batch_size, math.ceil(count / ranks)))

    def _past_in(self, regime: Learner, checkpoint: dict[str, Any], run: RunDir | None) -> dict[str, Any]:
        return {"fps": checkpoint[RECORD]["clip_format"][2], **checkpoint.get(type(self).__qualname__, {})}

    def follow(self, regime: Learner, checkpoint: dict[str, Any] | None, run: RunDir | None = None) -> None:
        """Adopt a checkpoint's frame rate and held-out samples, or reset with None. Call before the regime's check."""
        if self._used:  # by an earlier run in this process, since which the files may have changed
            for name in [name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)]:
                delattr(self, name)
            self._used, regime.data = False, None
        self.past, self.comparable = checkpoint and self._past_in(regime, checkpoint, run), True
        self._has_dropped = False
        if checkpoint and "files" not in (self.past or {}):
            self._traces = Traces.of(checkpoint[RECORD]["scores"]["clips"], checkpoint["global_step"], run)

    def changes(self, regime: Learner) -> str | None:
        """Describe how the data differs from the checkpoint's, or return None if unknown. Call after `follow`.

        Nothing is encoded. The text is empty if the data is the same, wherever it now lies.
        """
        self._used = True
        if self.past is None or "inventory" not in self.past or (lines := self.inventory()) is None:
            return None
        return differences(self.past["inventory"], packed(lines))

    def state_dict(self) -> dict[str, Any]:
        state = {
            "fps": self.rate(),
            "inventory": self._inventory,
            "files": self._held_files,
            "scored": self._scored,
            "splits": None if self._held_files is None or self.heeds_splits else False,
        }
        return {name: value for name, value in state.items() if value is not None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        regime = learner_of(self.trainer)
        if self.past is None and state_dict != self.state_dict():  # a plain Trainer reads its checkpoint after `setup`
            self.past = state_dict
            regime.check(self)
            self.setup("fit")
        if self._inventory and (changes := differences(state_dict.get("inventory", self._inventory), self._inventory)):
            log.warning("The data has changed since the checkpoint: %s. Training goes on with it.", changes)
        self.drop_stale_scores(regime)

    def drop_stale_scores(self, regime: Learner) -> None:
        """Drop the scores from before training if the held-out samples have changed. It is safe to call twice."""
        if not self.comparable and not self._has_dropped:
            self._has_dropped = True
            log.warning("The held-out samples have changed, so the scores from before training are dropped.")
            regime.scores.forget_start(validates=bool(self.val_dataloader()))

    def setup(self, stage: str) -> None:
        if stage == "predict":  # a Trainer keeps the data module of its last call
            return
        regime = learner_of(self.trainer)
        regime.check_once(self)
        self._used = True
        self._training, self._validation = self.datasets(regime)
        if self._held_files is not None and self.past is not None and "files" not in self.past:
            self.comparable = self.is_as_before(self.past, self._traces)
            if not self.comparable:
                log.warning("The checkpoint does not say what was held out, so the run may have seen what is now.")
        self.step_size = self.batch_size * regime.accumulate
        self.epoch = self.epoch_steps(self.step_size * Replicas.of(regime.trainer).size)
        if regime.trainer.state.fn == "fit" and not self.endless:
            fit_to_epochs(regime.trainer, self.epoch, type(self).__name__)
        self._inventory = None if (lines := self.inventory()) is None else packed(lines)

    def _loader(self, samples: Dataset[Any], sample_indices: Any) -> DataLoader[Any]:
        more: dict[str, Any] = {"num_workers": self.workers, "worker_init_fn": leave_signals_to_parent}
        more |= {"collate_fn": collated, "generator": torch.Generator()}
        more["pin_memory"] = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return DataLoader(Batches(samples), batch_sampler=sample_indices, **more)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if (trainer := self.trainer) is None or not hasattr(self, "_training"):
            return batch
        samples = self._training if trainer.training else self._validation
        return recovered(batch, samples, getattr(self, "cache", None), trainer)

    def training_indices(self, trainer: Trainer, step: Callable[[], int]) -> Iterable[Any]:
        return TrainingIndices(self.step_size, *Replicas.of(trainer), step)

    def validation_indices(self, trainer: Trainer) -> Sequence[Any]:
        counts = self.buckets(self._validation)
        return bucketed_indices(counts, self.validation_batch_size, *Replicas.of(trainer))

    def train_dataloader(self) -> Epoch:
        assert self.trainer is not None
        steps = None if self.endless else self.epoch
        sample_indices = self.training_indices(self.trainer, partial(data_step, self.trainer, steps))
        return Epoch(self._loader(self._training, sample_indices), steps)

    def val_dataloader(self) -> Epoch:
        assert self.trainer is not None
        batches = self.validation_indices(self.trainer)
        return Epoch(self._loader(self._validation, batches), len(batches))

    def test_dataloader(self) -> Epoch:
        """Return the validation loader, since there is no separate test set."""
        return self.val_dataloader()
