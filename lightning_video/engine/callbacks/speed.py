"""A run's throughput, its peak memory, and its time spent waiting for data."""

import logging
import resource
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger

log = logging.getLogger(__name__)


def peak_memory(device: torch.device) -> int:
    """Return the peak bytes of a GPU's tensors, or on a CPU of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclass
class _Span:
    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    waited: float = 0.0


class Speed(Checkpoint):
    """Logs this rank's figures whenever the losses are logged. Validation and saving are not in its times.

    It is a `Checkpoint` because Lightning calls those last, so that only fetching a batch lies between its end of one
    step and its start of the next.
    """

    def __init__(self, loggers: Sequence[Logger]) -> None:
        self.loggers, self.window, self.whole = loggers, _Span(), _Span()
        self._idle_from = self._began = perf_counter()
        self._saving_from: float | None = None

    def _synchronised_time(self, device: torch.device) -> float:
        """Wait for the device to finish its queued work, and return the time."""
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return perf_counter()

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Reset the peak memory, now that the text encoder has left the device."""
        if (device := trainer.strategy.root_device).type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._idle_from = perf_counter()

    on_validation_end = on_train_start

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        self._began, self._saving_from = perf_counter(), None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        self._saving_from = self._synchronised_time(pl_module.device)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        due = trainer.global_step % trainer.log_every_n_steps == 0 or trainer.should_stop  # type: ignore[attr-defined]
        ended = self._saving_from or (self._synchronised_time(pl_module.device) if due else perf_counter())
        for span in (self.window, self.whole):
            span.steps += 1
            span.samples += pl_module.global_batch
            span.seconds += ended - self._idle_from
            span.waited += self._began - self._idle_from
        if due:
            span, self.window = self.window, _Span()
            figures = {
                "speed/samples_per_second": span.samples / span.seconds,
                "speed/step_seconds": span.seconds / span.steps,
                "speed/data_wait_seconds": span.waited / span.steps,
                "speed/peak_memory_gb": peak_memory(pl_module.device) / 1e9,
            }
            for logger in self.loggers:
                logger.log_metrics(figures, step=trainer.global_step)
        self._idle_from = perf_counter()

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if (span := self.whole).steps and trainer.is_global_zero:
            log.info(
                "Speed: %.3g samples a second, %.0f%% of the time waiting for data. Peak memory: %.2f GB.",
                *(span.samples / span.seconds, 100 * span.waited / span.seconds, peak_memory(pl_module.device) / 1e9),
            )
