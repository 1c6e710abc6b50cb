"""Saving a run as it goes."""

from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_video.core.files import publishing
from lightning_video.core.run_dir import RunDir

KEPT = 2


class Checkpoints(Checkpoint):
    """Saves every `every` steps and at the end, by rename, and keeps the newest two."""

    def __init__(self, run: RunDir, every: int) -> None:
        self.run, self.every = run, every

    def _save(self, trainer: Trainer) -> Path:
        path = self.run.checkpoint_file(trainer.global_step)
        with publishing(path) as draft:
            trainer.save_checkpoint(draft, weights_only=False)
        for old in self.run.checkpoints()[:-KEPT]:
            old.unlink()
        return path

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if trainer.global_step >= trainer.max_steps:
            trainer.should_stop = True  # so that Lightning validates once more; the save follows that
        elif trainer.global_step % self.every == 0:
            self._save(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)
