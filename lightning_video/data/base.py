"""What every data module shares: loaders whose order depends on the seed and the step alone."""

from typing import Any

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from lightning_video.core.batches import ClipFormat
from lightning_video.core.signals import leave_signals_to_parent
from lightning_video.data.order import TrainingPlaces, bucketed_places


class RegimeData(LightningDataModule):
    """A subclass supplies `check` and `datasets`.

    A dataset is indexed by place, and its samples carry `place` and `real`. Training places count up without end.
    Validation places from the dataset's length on are padding: they give any sample, with `real` false.
    """

    arguments: dict[str, Any]

    def __init__(self, batch_size: int, validation_batch_size: int, workers: int) -> None:
        super().__init__()
        self.batch_size, self.validation_batch_size, self.workers = batch_size, validation_batch_size, workers

    def check(self) -> ClipFormat:
        """Refuse what can be refused without decoding, and return the format that clips are brought to."""
        raise NotImplementedError

    def datasets(self, regime: Any) -> tuple[Dataset[Any], Dataset[Any]]:
        """For training, and for validation. The second has a length."""
        raise NotImplementedError

    def buckets(self, validation: Any) -> list[int]:
        """The lengths of the runs of validation samples that may share a batch."""
        return [len(validation)]

    def setup(self, stage: str) -> None:
        regime: Any = self.trainer and self.trainer.lightning_module
        regime.check_once(self)
        self._training, self._validation = self.datasets(regime)
        self._step_size = self.batch_size * regime.accumulate

    def _loader(self, samples: Dataset[Any], places: Any) -> DataLoader[Any]:
        workers: dict[str, Any] = {"num_workers": self.workers, "worker_init_fn": leave_signals_to_parent}
        return DataLoader(samples, batch_sampler=places, generator=torch.Generator(), **workers)

    def train_dataloader(self) -> DataLoader[Any]:
        trainer = self.trainer
        assert trainer is not None
        places = TrainingPlaces(self._step_size, trainer.global_rank, trainer.world_size, lambda: trainer.global_step)
        return self._loader(self._training, places)

    def val_dataloader(self) -> DataLoader[Any]:
        trainer = self.trainer
        assert trainer is not None
        counts = self.buckets(self._validation)
        places = bucketed_places(counts, self.validation_batch_size, trainer.global_rank, trainer.world_size)
        return self._loader(self._validation, places)
