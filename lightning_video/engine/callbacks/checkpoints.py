"""When a run is saved, and which checkpoints are kept."""

import logging
from collections.abc import Iterable
from typing import Any, Literal

from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_video.core.errors import UserError, suggestion
from lightning_video.core.files import discard, write_json
from lightning_video.core.option import option
from lightning_video.core.run_dir import BEST_FORMAT, RunDir
from lightning_video.engine.callbacks.signals import StopSignals
from lightning_video.engine.strategy_hooks import IN_BACKGROUND, hooks_of

log = logging.getLogger(__name__)


@option
class KeepBest:
    """Save at every validation, and keep the checkpoint with the best score. `<run>@best` opens it."""

    metric: str = "val/loss"  # a validation score, by its logged name
    mode: Literal["min", "max"] = "min"  # whether its lowest or its highest value is the best


def _stop(trainer: Trainer) -> None:
    """Stop the Trainer despite `min_epochs` and `min_steps`, which should hold back only early stopping."""
    trainer.should_stop, trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = True, 0, None


class Checkpoints(Checkpoint):
    """Saves every `every` steps, at the end, and before stopping for a signal after a step or a validation batch."""

    def __init__(
        self, run: RunDir, every: int, keep_last: int, keep_best: KeepBest | None, signals: StopSignals
    ) -> None:
        self.run, self.every, self.keep_last, self.keep_best, self.signals = run, every, keep_last, keep_best, signals
        self.saved_step, self.optional, self.rescores = -1, dict[str, str](), False
        self._writing = False

    def _prune(self) -> None:
        for old in self.run.checkpoints()[: -self.keep_last]:
            if not self.run.is_kept(old):
                discard(old)

    def _save(self, trainer: Trainer, wait: bool = True) -> None:
        """Save. Unless it is to `wait`, a strategy that shards goes on training while the files are written."""
        self._finish(trainer)
        trainer.save_checkpoint(self.run.checkpoint_file(trainer.global_step), False, IN_BACKGROUND)
        self.saved_step, self._writing = trainer.global_step, True
        self._finish(trainer, wait)

    def _finish(self, trainer: Trainer, wait: bool = True) -> None:
        """Once the last save is on disk, delete what it replaces. Raise if it has failed."""
        hooks = hooks_of(trainer.strategy)
        if self._writing and (wait or not hooks.is_saving()):
            self._writing = False
            hooks.finish_saving()
            if trainer.is_global_zero:
                self._prune()

    def _rank(self, trainer: Trainer, scores: dict[str, float]) -> None:
        """Record this step's checkpoint as the best, if its score is."""
        if self.keep_best is None or not trainer.is_global_zero or self.keep_best.metric not in scores:
            return
        metric, sign, best = self.keep_best.metric, 1 if self.keep_best.mode == "min" else -1, self.run.best()
        if sign * scores[metric] < (sign * best["value"] if best.get("metric") == metric else float("inf")):
            name = self.run.checkpoint_file(trainer.global_step).name
            found = {"checkpoint": name, "metric": metric, "value": scores[metric], "scores": scores}
            write_json(self.run.best_file, {"format": BEST_FORMAT, **found})
            self._prune()

    def rank_anew(self) -> None:
        """Forget the best score, because scores on changed held-out samples cannot be compared with it."""
        if not (best := self.run.best()):
            return
        if (old := self.run.checkpoint_dir / best["checkpoint"]).exists():
            self.run.keep(old, f"It had the best {best['metric']}, {best['value']:g}, on earlier held-out samples.")
            log.warning(
                "keep_best begins anew, since the held-out samples have changed. The best so far stays: %s", old
            )
        discard(self.run.best_file)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.optional = pl_module.optional_scores
        if trainer.max_steps == 0:  # Lightning will not begin to train
            self._save(trainer)
        self.rescores = pl_module.scores.interrupted
        trainer.fit_loop.epoch_loop.max_steps += self.rescores  # or it would not begin after the last step

    def on_sanity_check_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.signals.listen()

    def check(self, scores: Iterable[str], resumes: bool = False) -> None:
        known = {name.removesuffix("_before") for name in scores}
        if self.keep_best is None or self.keep_best.metric in known:
            return
        if resumes and not known:
            log.warning("keep_best has no effect from here on, since this run has no held-out samples to score.")
            return
        if (metric := self.keep_best.metric) not in self.optional:
            hint = (
                suggestion(self.keep_best.metric, known)
                if known
                else "this run has no validation, so set keep_best=null"
            )
            raise UserError(f"keep_best.metric={self.keep_best.metric} is not a score of this run; {hint}")
        # An experiment may ask for such a score by default, and must also run without it.
        log.warning("keep_best: %s needs %s. Without them, no checkpoint is the best.", metric, self.optional[metric])

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.signals.listen()
        self.saved_step = trainer.global_step
        if self.rescores:
            self._validate_again(trainer)

    def _validate_again(self, trainer: Trainer) -> None:
        """Rerun the validation that the checkpoint interrupted, which Lightning would skip."""
        loop = trainer.fit_loop.epoch_loop
        loop.max_steps -= 1
        if trainer.global_step == trainer.max_steps:
            self.saved_step = -1  # so that it is saved with its scores
        trainer.validating, loop.val_loop.restarting = True, False
        loop.val_loop.run()
        trainer.training = True

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        loop = trainer.fit_loop.epoch_loop.val_loop
        if not loop.batch_progress.is_last_batch and self.signals.agreed(trainer.strategy):
            pl_module.scores.interrupt()
            _stop(trainer)
            self.saved_step = -1
            raise StopIteration  # which Lightning takes for the end of the validation data

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        self._finish(trainer, wait=False)
        step = trainer.global_step
        validates = step % (trainer.val_check_batch or step + 1) == 0
        due = step // self.every > self.saved_step // self.every or (validates and self.keep_best is not None)
        if step >= trainer.max_steps:
            _stop(trainer)  # so that Lightning validates once more; the save follows that
        elif self.signals.agreed(trainer.strategy):
            self._save(trainer)
            _stop(trainer)
            if not validates:
                trainer.limit_val_batches = 0
        elif due and not any(pl_module.stepper.skips.values()):  # a diverging run must not push out good saves
            self._save(trainer, wait=False)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.saved_step == trainer.global_step and self.keep_best is not None:
            self._finish(trainer)  # the earlier best must stay until this one is on disk
            self._rank(trainer, pl_module.scores.values)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        try:
            self._finish(trainer)
        except (UserError, RuntimeError) as error:  # the first error is the one to end with
            log.warning("The save that was under way has failed too: %s", error)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._finish(trainer)
        if self.saved_step != trainer.global_step:
            self._save(trainer)
            self._rank(trainer, pl_module.scores.values)
        self.signals.agreed(trainer.strategy)  # one may have come in the last step, validation or save
