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
    """In place of a batch. A loader's worker has no encoders, so it leaves the batch to the process that trains."""

    def __init__(self, places: Sequence[int]) -> None:
        self.places = places


class Batches(Dataset[Any]):
    """Whole batches of `samples`, each at the list of its places."""

    def __init__(self, samples: Dataset[Any]) -> None:
        self.samples = samples

    def __getitems__(self, places: Sequence[int]) -> Any:
        try:
            return [self.samples[place] for place in places]
        except UserError:
            return Unread(places)


def collated(samples: Any) -> Any:
    return samples if isinstance(samples, Unread) else default_collate(samples)


def _sample(samples: Dataset[Any], place: int, cache: Cache | None) -> Any:
    remade = list[Path]()
    while True:
        try:
            return samples[place]
        except LostError as error:
            if cache is None or remade.count(error.path) == MOST_REMADE:
                raise
            remade.append(error.path)
            cache.remake(error.path)


def _save(trainer: Trainer) -> str:
    """Between two steps, on every rank. Returns what to tell the user."""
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
    """Every rank must pass each of its batches through this, since all end if one has to."""
    fault, strategy = "", trainer.strategy
    if isinstance(batch, Unread):
        try:
            batch = default_collate([_sample(samples, place, cache) for place in batch.places])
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
