"""Samples that cannot be read in the middle of a run: they are encoded again, or else the run is saved and ends."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from torch.utils.data import Dataset, default_collate

from lightning_video.core.errors import UserError
from lightning_video.core.run_dir import RunDir
from lightning_video.datasets.cache import Cache, LostError
from lightning_video.datasets.learner import learner_of

MOST_REMADE = 3  # times that one entry is made for one sample, while the cache is still being deleted


class Unread:
    """A batch that a loader worker could not read. The training process, which has the encoders, remakes it."""

    def __init__(self, sample_indices: Sequence[int]) -> None:
        self.sample_indices = sample_indices


class Batches(Dataset[Any]):
    """A dataset that fetches whole batches of `samples`, and returns `Unread` for one that fails."""

    def __init__(self, samples: Dataset[Any]) -> None:
        self.samples = samples

    def __getitems__(self, sample_indices: Sequence[int]) -> Any:
        try:
            return [self.samples[sample_index] for sample_index in sample_indices]
        except UserError:
            return Unread(sample_indices)


def collated(samples: Any) -> Any:
    return samples if isinstance(samples, Unread) else default_collate(samples)


def _sample(samples: Dataset[Any], sample_index: int, cache: Cache | None) -> Any:
    remade = list[Path]()
    while True:
        try:
            return samples[sample_index]
        except LostError as error:
            if cache is None or remade.count(error.path) == MOST_REMADE:
                raise
            remade.append(error.path)
            cache.remake(error.path)


def _save(trainer: Trainer) -> str:
    """Save a checkpoint between two steps, on every rank. Return the sentence to add to the error."""
    regime = learner_of(trainer)
    if trainer.state.fn != "fit" or regime.run_dir is None or not trainer.global_step:
        return ""
    run, step = RunDir(regime.run_dir), trainer.global_step
    if not trainer.strategy.broadcast(run.checkpoint_file(step).exists()):
        if trainer.validating:
            regime.interrupt_validation()
            trainer.fit_loop.epoch_loop.val_loop.batch_progress.reset()  # or a resume would score half of the batches
        trainer.save_checkpoint(run.checkpoint_file(step), weights_only=False)
    return f". The run is saved at step {step}; then go on with resume={run.path}"


def recovered(batch: Any, samples: Dataset[Any], cache: Cache | None, trainer: Trainer) -> Any:
    """Remake an `Unread` batch, or else save and fail on all ranks. Every rank must call it for every batch."""
    fault, strategy = "", trainer.strategy
    if isinstance(batch, Unread):
        try:
            batch = default_collate([_sample(samples, sample_index, cache) for sample_index in batch.sample_indices])
            batch = trainer.precision_plugin.convert_input(batch)
        except UserError as error:
            fault = str(error)
    if trainer.world_size > 1:
        own = torch.tensor(trainer.global_rank if fault else -1, device=strategy.root_device)
        if (rank := int(strategy.reduce(own, reduce_op="max"))) >= 0:
            fault = strategy.broadcast(fault, rank)
    if fault:
        raise UserError(fault + _save(trainer))
    return batch
