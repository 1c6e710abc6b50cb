"""Choosing a run's directory, making sure that nothing in it is lost, and finding where to resume."""

import importlib.metadata
import itertools
import json
import logging
import os
import platform
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch

from lightning_video import config
from lightning_video.core.checkpoint_file import RECORD, DamagedError, read_checkpoint
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import PARTIAL, absolute, discard, remove, unused, write_json
from lightning_video.core.run_dir import RunDir
from lightning_video.data.annotations import SUFFIX
from lightning_video.training.settings import RunSettings

_LIBRARIES = ("lightning-video", "torch", "lightning", "diffusers", "transformers", "peft", "av")
_LOCK = ".lock"
_PREPARED = ("report.json", "contact_sheet")  # what `prepare` leaves, given the same output_dir
_ANNOTATIONS = "train_jsons"
# Settings that may change on a resume. The global batch, which the last two make up, is checked by itself.
_FREE = ("data.workers", "data.cache", "data.validation_batch_size", "data.batch_size", "regime.accumulate")

log = logging.getLogger(__name__)


class Start(NamedTuple):
    """Where a run is, and what it continues from."""

    run: RunDir
    resumed: bool
    checkpoint: Path | None = None
    step: int = 0
    global_batch: int | None = None


def _job() -> str | None:
    """The scheduler's name for this job, which it keeps when it is requeued."""
    return os.environ.get("SLURM_JOB_ID") or os.environ.get("SUBMITIT_LOCAL_JOB_ID")


def _is_requeued(run: RunDir) -> bool:
    """Not merely started again in one allocation: SLURM counts restarts, and submitit starts a job once."""
    restarted = "SLURM_RESTART_COUNT" in os.environ or "SUBMITIT_EXECUTOR" in os.environ
    if not (restarted and run.exists() and run.environment_file.exists()):
        return False
    return bool(json.loads(run.environment_file.read_text()).get("job") == _job())


def _annotations(run: RunDir, data: dict[str, Any]) -> dict[Path, Path]:
    """Each annotation file that the data names, by the place of the run's copy."""
    values = [value for key, value in data.items() if key == "path" or key.endswith("_path")]
    names = [name for value in values for name in (value if isinstance(value, list) else [value])]
    copies: dict[Path, Path] = {}
    for file in dict.fromkeys(Path(name) for name in names if str(name).lower().endswith(SUFFIX)):
        places = (run.path / _ANNOTATIONS / (f"{n}_" * (n > 1) + file.name) for n in itertools.count(1))
        copies[next(place for place in places if place not in copies)] = file
    return copies


def check_unchanged(run: RunDir, description: dict[str, Any]) -> None:
    """Refuse to resume with settings other than the run's own."""
    old, new = (config.with_weights(c, run.pinned) for c in (run.read_config(), description))
    for each in (old, new):
        each["trainer"] = {"precision": each["trainer"].get("precision", "32-true")}
    changes = [c for key in ("seed", "trainer", "regime", "data") for c in config.differences(old[key], new[key], key)]
    if changes := [change for change in changes if change.split()[0] not in _FREE]:
        raise UserError(f"resume: {'; '.join(changes)}. Put that back, or start a new run with weights={run.path}")
    for copy, file in _annotations(run, new["data"]).items():
        if copy.exists() and file.exists() and copy.read_bytes() != file.read_bytes():
            raise UserError(
                f"resume: {file} has changed. Put it back from {copy}, or start a new run with weights={run.path}"
            )


def choose(settings: RunSettings, description: dict[str, Any]) -> Start:
    """Reads, and writes nothing."""
    if settings.resume is not None:
        with about("resume"):
            run = RunDir.open(settings.resume)
        if settings.output_dir is not None and absolute(settings.output_dir) != run.path:
            raise UserError("output_dir: a resumed run stays in its own directory; remove output_dir")
        if run.chosen or not run.environment_file.exists():
            raise UserError(f"resume: {settings.resume} is not a run's own directory; start from it with weights=")
    elif settings.output_dir is None:
        stem = absolute(Path("runs", settings.name, time.strftime("%Y-%m-%d_%H-%M-%S")))
        return Start(RunDir(unused(stem)), resumed=False)
    elif not _is_requeued(run := RunDir(absolute(settings.output_dir))):
        _check_free(run)
        return Start(run, resumed=False)
    check_unchanged(run, description)
    return Start(run, resumed=True)


def _check_free(run: RunDir) -> None:
    """A run that ended before its first checkpoint holds nothing to lose."""
    if run.checkpoints() or run.summary_file.exists() or any(run.checkpoint_dir.glob("*.damaged")):
        raise UserError(f"output_dir: {run.path} holds a run already; give a new folder, or continue it with resume=")
    if run.path.exists() and not run.environment_file.exists():
        others = [p for p in run.path.glob("*") if not p.name.startswith((PARTIAL, _LOCK, *_PREPARED))]
        if others or not run.path.is_dir():
            raise UserError(f"output_dir: {run.path} is not an empty folder; give a new one")


def _continued(start: Start, steps: int, layout: str) -> Start:
    """From the newest checkpoint that is whole. Damaged ones are set aside, not deleted."""
    damaged: list[tuple[Path, DamagedError]] = []
    for path in reversed(start.run.checkpoints()):
        try:
            checkpoint = read_checkpoint(path, verify=True)
        except DamagedError as error:
            damaged.append((path, error))
            continue
        step, record = checkpoint["global_step"], checkpoint[RECORD]
        if step > steps:
            raise UserError(f"steps={steps}, but this run is at step {step} already; give a larger number")
        if step == 0 < steps:  # it holds only the start, whose scores are still to be taken
            return start
        if step < steps and record["layout"] != layout:
            raise UserError(
                f"resume: the optimizer was saved for {record['layout']}, and cannot be read under {layout}; "
                f"put strategy and trainer.devices back, or start a new run with weights={start.run.path}"
            )
        for bad, cause in damaged:
            log.warning("%s. It is set aside, and the run continues from %s.", cause, path.name)
            bad.replace(bad.with_suffix(f".{time.time_ns()}.damaged"))
        return start._replace(checkpoint=path, step=step, global_batch=record["global_batch"])
    if damaged:
        raise UserError(f"resume: {damaged[0][1]}, and there is no whole checkpoint before it; start a new run")
    return start


def _unwritable(run: RunDir, error: OSError) -> UserError:
    return UserError(f"output_dir: cannot write to {run.path} ({error.strerror}); free space or give another folder")


def claim(settings: RunSettings, description: dict[str, Any], layout: str, held: ExitStack) -> Start:
    """Lock the directory for as long as `held` lasts, and find the checkpoint to go on from."""
    start = choose(settings, description)
    run, named = start.run, start.resumed or settings.output_dir is not None
    try:
        run.path.mkdir(parents=True, exist_ok=named)
    except OSError as error:
        if named or not run.path.is_dir():
            raise _unwritable(run, error) from error
        return claim(settings, description, layout, held)  # another job has taken this second's name
    try:
        held.enter_context(filelock.FileLock(run.path / _LOCK, timeout=5))
        if start.resumed:
            return _continued(start, settings.steps, layout)
        _check_free(run)  # again: the process that held the lock may have filled it
        return start
    except filelock.Timeout:
        raise UserError(f"another process is training in {run.path}; wait for it, or give another output_dir") from None
    except OSError as error:
        raise _unwritable(run, error) from error


def _environment() -> dict[str, Any]:
    versions = {}
    for name in _LIBRARIES:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = "not installed"
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    machine = {"python": platform.python_version(), "platform": platform.platform(), "device": device}
    return {**machine, "job": _job(), **versions}


def write(start: Start, description: dict[str, Any]) -> None:
    run = start.run
    if start.resumed:  # keep the names of starters, which `description` has as this run's copies
        saved = run.read_config()["regime"]
        split = {name: value for name, value in description["regime"].items() if name == "accumulate"}
        description = description | {"regime": saved | split}
    try:
        for draft in list(run.path.glob(f"**/{PARTIAL}*")):
            remove(draft)
        remove(run.summary_file)
        write_json(run.environment_file, _environment())
        if not start.resumed:
            for left in ("starters", _ANNOTATIONS, "wandb/run.json", run.sample_dir, run.log_file, run.report_file):
                discard(run.path / left)  # by an attempt that ended before its first checkpoint
            for copy, file in _annotations(run, description["data"]).items():
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)
        run.write_config(description)
        for source in config.weights_in(description["regime"]):
            run.pin(source)
    except OSError as error:
        raise _unwritable(run, error) from error
