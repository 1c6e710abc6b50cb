"""Epochs over data whose order follows from the step alone."""

import itertools
from collections.abc import Iterator
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer
from torch.utils.data import DataLoader

from lightning_video.core.errors import UserError


class Epoch:
    """An iterable over the next `steps` batches of a loader, or over all of them if `steps` is None.

    It is no `DataLoader`, because Lightning would replace the sampler, which has divided the ranks' shares already.
    """

    def __init__(self, loader: DataLoader[Any], steps: int | None) -> None:
        self.loader, self.steps = loader, steps

    def __iter__(self) -> Iterator[Any]:
        yield from itertools.islice(self.loader, self.steps)

    def __len__(self) -> int:
        if self.steps is None:
            raise TypeError("this data has no end")
        return self.steps

    def __bool__(self) -> bool:
        return self.steps != 0

    def state_dict(self) -> dict[str, Any]:
        """Return no state, as the step decides the order. Having these methods tells Lightning that it can resume."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def data_step(trainer: Trainer, epoch: int | None) -> int:
    """Return the step whose batch comes next. Under `overfit_batches`, the first few repeat."""
    if not (few := trainer.overfit_batches):  # type: ignore[attr-defined]
        return trainer.global_step
    repeated = min(few, epoch or few) if isinstance(few, int) else int(few * (epoch or 0))
    return trainer.global_step % repeated if repeated else trainer.global_step


def fit_to_epochs(trainer: Trainer, epoch: int | None, name: str) -> None:
    """Refuse a Trainer that would wait for the end of endless data. One that counts steps validates by steps."""
    by_steps = isinstance(trainer.val_check_interval, int)
    if epoch is not None:
        if by_steps and trainer.max_epochs == -1 and trainer.check_val_every_n_epoch == 1:
            trainer.check_val_every_n_epoch = None  # or Lightning would refuse an interval longer than an epoch
    elif not isinstance(trainer.limit_train_batches, int):
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        cause = f"{name} makes new samples without end, and so has no epochs"
        if trainer.max_steps < 0 and not any(isinstance(each, Timer) for each in callbacks):
            raise UserError(f"{cause}; give the Trainer max_steps, or limit_train_batches as an epoch's length")
        if not by_steps and any(isinstance(each, EarlyStopping) for each in callbacks):
            raise UserError(f"{cause}; for EarlyStopping, give the Trainer limit_train_batches or val_check_interval")
