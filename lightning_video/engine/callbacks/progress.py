"""A progress bar over the whole run, with the time left."""

import sys
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm


class StepBar(ProgressBar):
    """A progress bar over steps. Lightning's own counts the batches of an epoch, and a run's epoch has no end."""

    def __init__(self, total: int) -> None:
        super().__init__()
        self.total, self.enabled = total, True

    def disable(self) -> None:
        self.enabled = False

    def enable(self) -> None:
        self.enabled = True

    def _bar(self, title: str, **settings: Any) -> Any:
        pause = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10  # a log file wants few lines
        return tqdm(desc=title, disable=not self.enabled, mininterval=pause, dynamic_ncols=True, **settings)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.steps = self._bar("Training", total=self.total, initial=trainer.global_step, unit="step", smoothing=0.02)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        self.steps.set_postfix(loss=f"{pl_module.stepper.latest['train/loss']:.4f}", refresh=False)
        self.steps.update()

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.steps.close()

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            self.batches = self._bar("Scoring the start", total=sum(trainer.num_sanity_val_batches), leave=False)
        else:
            self.batches = self._bar("Validating", total=self.total_val_batches, leave=False)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.batches.update()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.batches.close()
