"""A run from its first check to its closing report."""

import json
import logging
import signal
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import PyTorchProfiler

from lightning_video.core.checkpoint_file import RECORD, read_checkpoint
from lightning_video.core.errors import Stopped, UserError, suggestion
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.clips import ClipData
from lightning_video.engine.callbacks.checkpoints import Checkpoints
from lightning_video.engine.callbacks.loggers import MetricsFile
from lightning_video.engine.callbacks.report import Report, refresh_report, score_table, write_results
from lightning_video.engine.callbacks.signals import StopSignals
from lightning_video.engine.callbacks.speed import Speed
from lightning_video.engine.callbacks.trackers import Place, tracking
from lightning_video.methods.checks import check_bases, check_prefix
from lightning_video.methods.samples import requests_of
from lightning_video.regimes import Regime
from lightning_video.reports.reading import read_json
from lightning_video.training import directory
from lightning_video.training.directory import Start
from lightning_video.training.launch import Launch
from lightning_video.training.lora_exports import LoraExports, check_lora_exports
from lightning_video.training.memory.dry_run import report_memory
from lightning_video.training.messages import log, messages, plainly
from lightning_video.training.pinned_weights import set_sources, sources_of
from lightning_video.training.resume_checks import check_finished, check_length, keep_global_batch, prepare_resume
from lightning_video.training.samples import Sampler
from lightning_video.training.settings import RunSettings, describe_run
from lightning_video.training.trainer_arguments import epochs_to_steps, move_trainer_arguments, needs_epochs


class _LogFile(logging.FileHandler):
    """A log file that ignores write errors. On a full disk, the checkpoint's write reports the problem."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


def _check_objective(objective: str | None, scores: Iterable[str]) -> None:
    known = {*scores, *(name.removesuffix("_before") for name in scores)}
    if objective is not None and objective not in known:
        hint = suggestion(objective, known) if known else "this run has no validation, so remove objective"
        raise UserError(f"objective={objective} is not a score of this run; {hint}")


def _stop(launch: Launch, signals: StopSignals, outcome: str) -> NoReturn:
    log.info(message := f"{signal.Signals(signals.stopped_by).name} {outcome}")
    signals.hand_on()
    if not launch.is_leader:  # a launcher kills the other ranks as soon as one fails
        raise SystemExit(0)
    raise Stopped(message, 128 + signals.stopped_by)


def _drop_weights_at_end(trainer: Trainer, regime: Regime) -> None:
    """Free the networks and optimizers at teardown, where Lightning would copy them to the host on every rank."""
    teardown = trainer.strategy.teardown

    def dropping() -> None:
        trainer.strategy.optimizers = []
        if hasattr(regime, "networks"):
            del regime.networks
        teardown()

    trainer.strategy.teardown = dropping  # type: ignore[method-assign]


def _fit(
    regime: Regime,
    data: RegimeData,
    launch: Launch,
    start: Start,
    sweep: Path | None,
    signals: StopSignals,
    keep_weights: bool,
) -> int:
    settings, run = launch.settings, start.run
    metrics, timings = MetricsFile(run.metrics_file), MetricsFile(run.path / "speed.csv")
    loggers: list[Logger] = [metrics, *settings.loggers]
    place = Place(run.path, settings.name, sweep, None if start.checkpoint is None else start.step)
    keep_last = settings.keep_last or sys.maxsize
    checkpoints = Checkpoints(run, settings.checkpoint_every, keep_last, settings.keep_best, signals)
    description = describe_run(regime, data, settings)

    def begin(trainer: Trainer, module: object) -> None:
        """Update the run directory and the loggers, now that a resume has passed every check."""
        data.drop_stale_scores(regime)
        checkpoints.check(regime.scores.values, resumes=start.checkpoint is not None)
        _check_objective(settings.objective, regime.scores.values)
        if start.checkpoint is not None:
            launch.led(lambda: directory.write(start, description))
            if not data.comparable:
                launch.led(checkpoints.rank_anew)
            metrics.resume(
                start.step, None if start.step % launch.arguments["log_every_n_steps"] else regime.stepper.latest
            )
            timings.resume(start.step, None)
        for logger in loggers:
            logger.log_hyperparams(description)

    if settings.profile:
        schedule = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
        launch.arguments["profiler"] = PyTorchProfiler(run.path / "profile", "profile", schedule=schedule)
    speed = Speed([timings, *settings.loggers])
    callbacks = [checkpoints, speed, Report(run), LambdaCallback(on_train_start=begin)]
    if settings.export_every:
        callbacks.append(LoraExports(run, settings.name, settings.export_every))
    if settings.samples:
        callbacks.append(Sampler(run, settings.samples, signals, speed.on_train_start))
    trainer = launch.trainer(callbacks, loggers)
    if not keep_weights:
        _drop_weights_at_end(trainer, regime)
    where = f"{launch.ranks} x " * (launch.ranks > 1) + trainer.strategy.root_device.type
    where += "" if isinstance(launch.strategy, str) else f" under {type(launch.strategy).__name__}"
    where += f", {launch.hooks.sequence} to a sample" * (launch.hooks.sequence > 1)
    span, batch = f"from step {start.step} to {settings.steps}", data.batch_size * regime.accumulate * launch.replicas
    log.info("Training %s %s on %s, %d samples a step, in %s", settings.name, span, where, batch, run.path)
    with signals, tracking(loggers if launch.is_leader else [], place):
        try:
            data.endless = True
            trainer.fit(regime, datamodule=data, ckpt_path=start.checkpoint, weights_only=True)
        except SystemExit as end:  # Lightning's answer to a Ctrl-C that comes before our own handler listens
            if not isinstance(end.__context__, KeyboardInterrupt):
                raise
            log.info(message := f"Stopped before training began; go on with resume={run.path}")
            raise Stopped(message, 128 + signal.SIGINT) from None
        finally:
            data.endless = False
    if signals.stopped_by and (trainer.global_step < settings.steps or regime.scores.interrupted):
        if launch.is_leader:
            refresh_report(run)
        when = f"at step {trainer.global_step}. It is saved" if trainer.global_step else "before training began"
        _stop(launch, signals, f"stopped the run {when}; go on with resume={run.path}")
    return trainer.global_step


def _report(regime: Regime, start: Start, step: int) -> None:
    run = start.run
    write_results(run, regime, step)
    if regime.scores.values:
        log.info("\n%s\n\nVideo:   %s", score_table(regime), run.comparison_file)
    if run.best_file.exists():
        log.info("Best:    %s", run.checkpoint_dir / json.loads(run.best_file.read_text())["checkpoint"])
    if run.lora_dir.exists():
        log.info("LoRAs:   %s", run.lora_dir)
    refresh_report(run)
    log.info("Report:  %s", run.report_file)
    log.info("Results: %s", run.path)


def train(
    regime: Regime, data: RegimeData, settings: RunSettings, sweep: Path | None = None, keep_weights: bool = False
) -> Path:
    """Check everything that can be checked without weights, then train. Returns the run directory."""
    with messages() as kept, ExitStack() as held:
        if settings.tf32:
            held.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high")
        launch = Launch(settings := move_trainer_arguments(regime, settings))
        launch.trainer([], [], dry=True)
        resumes = prepare_resume(regime, data, settings)
        launch.hooks.check(regime.roles, regime.part)
        regime.seed = settings.seed
        if not resumes:
            check_bases(regime)
            check_prefix(regime)
        if isinstance(data, ClipData):
            data.must_hold_out = settings.watches_held_out_loss
        regime.check_once(data)
        requests_of(settings.samples, regime)
        check_lora_exports(settings.export_every, regime)
        if settings.dry_run:
            path = directory.choose(settings).run.path
            batch = data.batch_size * regime.accumulate * launch.replicas
            log.info(
                "The settings are sound, for %d samples a step. No weights were loaded and nothing was written.", batch
            )
            report_memory(regime, data, launch)
            return path

        launch.join()
        if not launch.is_leader:
            log.setLevel(logging.ERROR)
        if (leading := launch.led(lambda: sources_of(regime))) != sources_of(regime):  # a base has saved in between
            set_sources(regime, leading)
            regime.seed = settings.seed
            regime.check_once(data)
        start = directory.find_checkpoint(launch.led(lambda: directory.claim(settings, held)), launch)
        keep_global_batch(regime, data, start, launch.replicas)
        checkpoint = read_checkpoint(start.checkpoint) if start.checkpoint else None
        if needs_epochs(settings):
            data.follow(regime, checkpoint, start.run)
            launch.settings = settings = epochs_to_steps(regime, data, launch)
            check_length(regime, start, settings)
        if start.checkpoint is None:
            launch.led(lambda: directory.write(start, describe_run(regime, data, settings)))
        if launch.is_leader:
            kept.setTarget(plainly(_LogFile(start.run.log_file, encoding="utf-8")))
        regime.run_dir, signals = start.run.path, StopSignals()
        data.follow(regime, checkpoint, start.run)
        if checkpoint is not None:
            regime.scores.load(checkpoint[RECORD]["scores"])

        if start.checkpoint is not None and start.step == settings.steps and not regime.scores.interrupted:
            description = describe_run(regime, data, settings)
            launch.led(lambda: check_finished(regime, data, start, description))
            launch.led(lambda: directory.write_data_paths(start, description))
            log.info("%s has done its %d steps; give a larger steps= to go on.", start.run.path, start.step)
            if start.step == 0:  # it was saved before it was scored
                regime.scores.values = {k: v for k, v in read_json(start.run.summary_file).items() if k != "step"}
            _check_objective(settings.objective, regime.scores.values)
            step = start.step
        else:
            step = _fit(regime, data, launch, start, sweep, signals, keep_weights)
        launch.led(lambda: _report(regime, start, step))
        if signals.stopped_by in (signal.SIGINT, signal.SIGTERM):  # so that a sweep or a loop does not go on
            _stop(launch, signals, f"came after the last step. The run is complete, in {start.run.path}")
        return start.run.path
