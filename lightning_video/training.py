"""One training run: its checks, its directory and its Trainer."""

import dataclasses
import importlib.metadata
import itertools
import logging
import platform
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.loggers import Logger

from lightning_video import config
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute, is_taken, remove, write_json
from lightning_video.core.option import Count, Location, Whole, option
from lightning_video.core.run_dir import RECORD, RunDir, read_checkpoint
from lightning_video.data.clips import ClipData
from lightning_video.engine import WandbLogger
from lightning_video.engine.checkpoints import Checkpoints
from lightning_video.engine.loggers import MetricsFile
from lightning_video.engine.mechanics import mechanics_of
from lightning_video.engine.progress import StepBar
from lightning_video.engine.report import Report, score_table, write_results
from lightning_video.regimes import Regime

# Trainer arguments that a run sets itself, with what to use instead.
_RESERVED = {
    "max_steps": "steps",
    "max_epochs": "steps",
    "val_check_interval": "validate_every",
    "check_val_every_n_epoch": "validate_every",
    "accumulate_grad_batches": "regime.accumulate",
    "gradient_clip_val": "the clip of each role's optim",
    "default_root_dir": "output_dir",
    "enable_checkpointing": "checkpoint_every",
    "use_distributed_sampler": "data.batch_size",
    "logger": "logger",
    "strategy": "strategy",
}
_PRECISIONS = ("32-true", "bf16-mixed")
_LIBRARIES = ("lightning-video", "torch", "lightning", "diffusers", "transformers", "peft", "av")
# Settings that change where or how fast a run goes, and not what it computes.
_FREE_DATA_SETTINGS = ("workers", "cache", "validation_batch_size")

log = logging.getLogger("lightning_video")


@option
class RunSettings:
    steps: Count
    name: str = "run"
    seed: Whole = 0
    checkpoint_every: Count = 500
    validate_every: Count | None = None  # besides the start and the end
    output_dir: Location | None = None
    resume: Location | None = None
    dry_run: bool = False
    logger: Logger | None = None  # besides metrics.csv
    trainer: dict[str, Any] = dataclasses.field(default_factory=dict)


def _trainer_arguments(given: dict[str, Any]) -> dict[str, Any]:
    config.check_keys(given, Trainer, "trainer")
    for name in given.keys() & _RESERVED:
        raise UserError(f"trainer.{name} is set by the run itself; use {_RESERVED[name]}")
    arguments = {
        "devices": 1,
        "log_every_n_steps": 10,
        "num_sanity_val_steps": -1,
        "enable_model_summary": False,
        **given,
    }
    if arguments.get("accelerator", "auto") == "auto":  # Apple's MPS has no float64, which the losses use
        arguments["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    if arguments.get("precision", _PRECISIONS[0]) not in _PRECISIONS:
        raise UserError(f"trainer.precision={given['precision']} is not supported; use {' or '.join(_PRECISIONS)}")
    return arguments


def _trainer(run: RunDir, settings: RunSettings, resumed_step: int | None) -> Trainer:
    arguments = _trainer_arguments(settings.trainer)
    callbacks = [Checkpoints(run, settings.checkpoint_every), Report(run), *(arguments.pop("callbacks", None) or [])]
    if arguments.get("enable_progress_bar", True):
        callbacks.append(StepBar())
    if isinstance(settings.logger, WandbLogger):
        settings.logger.keep_in(run.path)
    loggers = [MetricsFile(run.path / "metrics.csv", resumed_step), *filter(None, [settings.logger])]
    try:
        trainer = Trainer(
            max_steps=settings.steps,
            val_check_interval=settings.validate_every or sys.maxsize,
            check_val_every_n_epoch=None,
            use_distributed_sampler=False,
            default_root_dir=run.path,
            callbacks=callbacks,
            logger=loggers,
            **arguments,
        )
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        given = ", ".join(f"trainer.{name}={value}" for name, value in settings.trainer.items())
        raise UserError(f"Lightning refuses {given}: {error}") from error
    mechanics_of(trainer.strategy)
    return trainer


def _new_run(settings: RunSettings) -> RunDir:
    if settings.output_dir is None:
        stem = absolute(Path("runs", settings.name, time.strftime("%Y-%m-%d_%H-%M-%S")))
        names = itertools.chain([stem], (Path(f"{stem}_{n}") for n in itertools.count(2)))
        return RunDir(next(path for path in names if not path.exists()))
    run = RunDir(absolute(settings.output_dir))
    if run.checkpoints():
        raise UserError(f"output_dir: {run.path} holds a run already; give a new folder, or continue it with resume=")
    if is_taken(run.path) and not (run.exists() and run.environment_file.exists()):
        raise UserError(f"output_dir: {run.path} is not an empty folder; give a new one")
    return run


def check_unchanged(run: RunDir, description: dict[str, Any]) -> None:
    """Refuse to resume with settings other than the run's own."""
    old, new = (config.with_weights(c, run.pinned) for c in (run.read_config(), description))
    old["data"] = {name: value for name, value in old["data"].items() if name not in _FREE_DATA_SETTINGS}
    changes = [change for key in ("seed", "regime", "data") for change in config.differences(old[key], new[key], key)]
    if changes:
        raise UserError(
            f"resume: {'; '.join(changes[:5])}. Put that back, or start a new run from this one with weights={run.path}"
        )


def _resumed_run(settings: RunSettings, description: dict[str, Any]) -> RunDir:
    with about("resume"):
        run = RunDir.open(settings.resume or "")
    if settings.output_dir is not None and absolute(settings.output_dir) != run.path:
        raise UserError("output_dir: a resumed run stays in its own directory; remove output_dir")
    if not run.environment_file.exists():
        raise UserError(f"resume: {settings.resume} holds no training state; start from it with weights= instead")
    check_unchanged(run, description)
    return run


def _environment() -> dict[str, Any]:
    versions = {}
    for name in _LIBRARIES:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = "not installed"
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    return {"python": platform.python_version(), "platform": platform.platform(), "device": device, **versions}


def _write_directory(run: RunDir, description: dict[str, Any], resumed: bool) -> None:
    if resumed:
        description = description | {"regime": run.read_config()["regime"]}
    else:
        remove(run.path / "starters")
    try:
        run.write_config(description)
        write_json(run.environment_file, _environment())
        for source in config.weights_in(description["regime"]):
            run.pin(source)
    except OSError as error:
        raise UserError(f"output_dir: cannot write to {run.path} ({error.strerror}); give another folder") from error


@contextmanager
def _logging() -> Iterator[MemoryHandler]:
    """Show our messages, keep them for run.log, and hide Lightning's advice on settings that are ours."""
    kept, lightning = MemoryHandler(1), [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    handlers = [kept] if log.hasHandlers() else [kept, logging.StreamHandler(sys.stdout)]
    levels = {logger: logger.level for logger in (log, *lightning)}
    for logger in levels:
        logger.setLevel(logging.INFO if logger is log else logging.WARNING)
    for handler in handlers:
        log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            for text in ("does not have many workers", "LeafSpec", "in eval mode at the start", "not resumable"):
                warnings.filterwarnings("ignore", f".*{text}")
            yield kept
    finally:
        for handler in handlers:
            log.removeHandler(handler)
        if kept.target is not None:
            kept.flush()
            kept.target.close()
        for logger, level in levels.items():
            logger.setLevel(level)


def describe_run(regime: Regime, data: ClipData, settings: RunSettings) -> dict[str, Any]:
    """What config.yaml holds."""
    plain = {name: value for name, value in settings.trainer.items() if name != "callbacks"}
    own = {name: getattr(settings, name) for name in ("name", "seed", "steps", "checkpoint_every", "validate_every")}
    return dict(config.describe({**own, "trainer": plain, "regime": regime, "data": data}))


def train(regime: Regime, data: ClipData, settings: RunSettings) -> Path:
    """Check everything that can be checked without weights, then train. Returns the run directory."""
    with _logging() as kept:
        description = describe_run(regime, data, settings)
        run = _new_run(settings) if settings.resume is None else _resumed_run(settings, description)
        checkpoint = run.checkpoints()[-1] if settings.resume and run.checkpoints() else None
        done = None if checkpoint is None else read_checkpoint(checkpoint)["global_step"]
        if done is not None and done > settings.steps:
            raise UserError(f"steps={settings.steps}, but this run is at step {done} already; give a larger number")
        regime.seed = settings.seed
        regime.check(data)
        trainer = _trainer(run, settings, done)
        if settings.dry_run:
            log.info("The settings are sound. No weights were loaded and nothing was written.")
            return run.path
        if hasattr(regime, "networks") and checkpoint is None:
            raise UserError("this regime has been trained or loaded already; build a new one, or resume its run")

        _write_directory(run, description, resumed=settings.resume is not None)
        kept.setTarget(logging.FileHandler(run.path / "run.log", encoding="utf-8"))
        if checkpoint is not None and done == settings.steps:
            log.info("%s has done its %d steps; give a larger steps= to go on.", run.path, done)
            regime.scores.load(read_checkpoint(checkpoint)[RECORD]["scores"])
        else:
            start = "" if done is None else f", from step {done}"
            log.info(
                "Training %s for %d steps on %s%s, in %s",
                settings.name,
                settings.steps,
                trainer.strategy.root_device,
                start,
                run.path,
            )
            remove(run.summary_file)
            for logger in trainer.loggers:
                logger.log_hyperparams(description)
            trainer.fit(regime, datamodule=data, ckpt_path=checkpoint, weights_only=True)
            done = trainer.global_step
        write_results(run, regime, done)
        if regime.scores.values:
            log.info("\n%s\n\nVideo:   %s", score_table(regime.scores, regime.product), run.comparison_file)
        log.info("Results: %s", run.path)
        return run.path
