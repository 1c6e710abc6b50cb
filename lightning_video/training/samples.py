"""Sampling a run's own prompts while it trains."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_video.core.errors import UserError
from lightning_video.core.files import write_json
from lightning_video.core.run_dir import RunDir
from lightning_video.datasets.ranks import progress
from lightning_video.engine.callbacks.report import refresh_report
from lightning_video.engine.callbacks.signals import StopSignals
from lightning_video.engine.callbacks.trackers import Tracker
from lightning_video.media.video_out import write_picture, write_video
from lightning_video.methods.latent import LatentRegime
from lightning_video.methods.samples import Sample, Samples, prepared
from lightning_video.reports.run import BASE_SAMPLE, PROMPTS_FORMAT
from lightning_video.training.messages import log


class Sampler(Checkpoint):
    """Writes `samples/prompts/<prompt>/step_<n>.mp4`, and once `base.mp4`, the model without what this run trains.

    It is a `Checkpoint` because Lightning calls those last, so that a step is saved before it is sampled.

    Args:
        done: Called after each round, whose time is no part of a step's.
    """

    def __init__(self, run: RunDir, samples: Samples, signals: StopSignals, done: Callable[..., None]) -> None:
        self.run, self.samples, self.signals, self.done = run, samples, signals, done
        self.sampled_step: int | None = None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        """Lightning calls this after the data's `setup`, and before the transformer is loaded."""
        with isolate_rng():
            self.prompts = prepared(self.samples, pl_module, pl_module.data)

    def _is_due(self, trainer: Trainer) -> bool:
        return bool(self.samples.every) and trainer.global_step % (self.samples.every or 1) == 0

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.max_steps == 0:  # Lightning will not begin to train
            self._sample(trainer, pl_module, due=True)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        """A resumed run makes up for what is missing: the samples of new prompts, or those that a stop cut short."""
        self._sample(trainer, pl_module, not trainer.global_step or self._is_due(trainer), only_missing=True)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        if self._is_due(trainer) and not trainer.should_stop:
            self._sample(trainer, pl_module, due=True)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.sampled_step != trainer.global_step and not self.signals.stopped_by:
            self._sample(trainer, pl_module, due=True)

    def _file(self, sample: Sample, stem: str) -> Path:
        return self.run.prompt_dir / sample.name / (stem + (".png" if sample.request.frames == 1 else ".mp4"))

    def _jobs(self, regime: LatentRegime, due: bool, only_missing: bool) -> list[tuple[int, Path]]:
        """List the files to write, each with its prompt's index. A LoRA can be left out at any step."""
        step, role, jobs = regime.global_step, regime.roles[regime.main_role], []
        for index, sample in enumerate(self.prompts):
            base, own = self._file(sample, BASE_SAMPLE), self._file(sample, f"step_{step:08d}")
            jobs += [(index, base)] * (not base.exists() and (not step or bool(role.lora and not role.full)))
            differs = bool(step or (role.lora and role.lora.weights))
            jobs += [(index, own)] * (due and differs and not (only_missing and own.exists()))
        return jobs

    def _sample(self, trainer: Trainer, regime: LatentRegime, due: bool, only_missing: bool = False) -> None:
        jobs = trainer.strategy.broadcast(self._jobs(regime, due, only_missing))
        hooks, step = regime.networks.hooks, trainer.global_step
        # Ranks that share weights or tokens make each sample together. Others divide them, on the report's node.
        together = hooks.shards or hooks.sequence > 1
        share, place = (1, 0) if together else (trainer.num_devices, trainer.global_rank)
        with isolate_rng(), regime.result.evaluating(), hooks.split_tokens():
            for start in progress(range(0, len(jobs), share), "Sampling", shown=trainer.is_global_zero):
                for index, path in jobs[start : start + share][place : place + 1]:
                    self._write(regime, self.prompts[index], path, together)
                if self.signals.agreed(trainer.strategy):
                    break
        self.sampled_step = step if due else None
        if trainer.is_global_zero:
            self._show(trainer, [(index, path) for index, path in jobs if path.exists()])
        self.done(trainer, regime)

    def _write(self, regime: LatentRegime, sample: Sample, path: Path, together: bool) -> None:
        request, role = sample.request, regime.roles[regime.main_role]
        if path.stem == BASE_SAMPLE and role.lora:
            request = dataclasses.replace(request, lora_strength=(0.0,))
        try:
            with regime.result.inference():
                frames = list(regime.result.stream(request, sample.picture))
            if regime.trainer.is_global_zero or not together:
                still = path.suffix == ".png"
                write_picture(path, frames[0]) if still else write_video(path, frames, regime.clip_format.fps)
        except (UserError, torch.OutOfMemoryError) as error:  # no sample is worth the run
            if together and not isinstance(error, UserError):  # the other ranks would wait for this one
                raise
            log.warning("%s could not be made, and training goes on: %s", path, error)

    def _show(self, trainer: Trainer, written: list[tuple[int, Path]]) -> None:
        listed = [
            {"folder": each.name, "prompt": each.request.prompt, "settings": each.settings} for each in self.prompts
        ]
        try:
            write_json(self.run.prompt_index_file, {"format": PROMPTS_FORMAT, "prompts": listed})
            for logger in (each for each in trainer.loggers if isinstance(each, Tracker)):
                for index, path in written:
                    logger.show(path, trainer.global_step, f"prompts/{index + 1}{'_base' * (path.stem == BASE_SAMPLE)}")
        except OSError as error:
            log.warning("The samples of step %d are not shown, and training goes on: %s", trainer.global_step, error)
        refresh_report(self.run)
