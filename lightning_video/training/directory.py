"""Choosing a run's directory, making sure that nothing in it is lost, and finding where to resume."""

import importlib.metadata
import json
import logging
import os
import platform
import shutil
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch

from lightning_video import config
from lightning_video.core.checkpoint_file import RECORD, DamagedError, read_checkpoint
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import (
    absolute,
    clear_abandoned,
    discard,
    is_draft,
    publishing,
    remove,
    unused,
    write_json,
)
from lightning_video.core.run_dir import RunDir, by_step
from lightning_video.training import changes
from lightning_video.training.launch import Launch
from lightning_video.training.pinned_weights import keep_available
from lightning_video.training.settings import RunSettings

ENVIRONMENT_FORMAT = 1
_LIBRARIES = ("lightning-video", "torch", "lightning", "diffusers", "transformers", "peft", "av")
_LOCK = ".lock"
_PREPARED = ("report.json", "contact_sheet")  # what `prepare` leaves, given the same output_dir

log = logging.getLogger(__name__)


class Start(NamedTuple):
    """Where a run is, and what it continues from."""

    run: RunDir
    resumed: bool
    checkpoint: Path | None = None
    step: int = 0
    global_batch: int | None = None


def _job() -> str | None:
    """Return the cluster scheduler's job id, which stays the same when the job is requeued."""
    return os.environ.get("SLURM_JOB_ID") or os.environ.get("SUBMITIT_LOCAL_JOB_ID")


def _read_environment(run: RunDir) -> dict[str, Any]:
    """Read the run's environment.json. Return an empty dict if it is missing, or is another program's."""
    with suppress(OSError, ValueError, TypeError):
        if (found := dict(json.loads(run.environment_file.read_bytes()))).keys() >= {"job", _LIBRARIES[0]}:
            return found
    return {}


def _is_requeued(run: RunDir) -> bool:
    """Whether the scheduler has requeued this run's job, as opposed to a new start in the same allocation."""
    restarted = "SLURM_RESTART_COUNT" in os.environ or "SUBMITIT_EXECUTOR" in os.environ
    return restarted and run.exists() and _read_environment(run).get("job", "") == _job()


def resumed_run(settings: RunSettings) -> RunDir | None:
    """Return the run that these settings resume, if any."""
    if settings.resume is None:
        run = None if settings.output_dir is None else RunDir(absolute(settings.output_dir))
        return run if run is not None and _is_requeued(run) else None
    with about("resume"):
        run = RunDir.open(settings.resume)
    if settings.output_dir is not None and absolute(settings.output_dir) != run.path:
        raise UserError("output_dir: a resumed run stays in its own directory; remove output_dir")
    if run.chosen or not run.environment_file.exists():
        raise UserError(f"resume: {settings.resume} is not a run's own directory; start from it with weights=")
    return run


def choose(settings: RunSettings) -> Start:
    """Choose the run directory, without writing anything."""
    if (run := resumed_run(settings)) is not None:
        return Start(run, resumed=True)
    if settings.output_dir is None:
        stem = absolute(Path("runs", settings.name, time.strftime("%Y-%m-%d_%H-%M-%S")))
        return Start(RunDir(unused(stem)), resumed=False)
    _check_free(run := RunDir(absolute(settings.output_dir)))
    return Start(run, resumed=False)


def _is_attempt(run: RunDir) -> bool:
    """Whether an earlier run began in this directory."""
    with suppress(UserError, OSError):
        return bool(_read_environment(run) and run.read_config())
    return False


def _check_free(run: RunDir) -> None:
    """Refuse an output folder that is in use. A run that ended before it saved any weights may be replaced."""
    saved = [*run.checkpoint_dir.glob("*"), *run.lora_dir.glob("*")]
    if run.exists() and (run.summary_file.exists() or not all(map(is_draft, saved))):
        raise UserError(f"output_dir: {run.path} holds a run already; give a new folder, or continue it with resume=")
    if run.path.exists() and not _is_attempt(run):
        own = (_LOCK, *_PREPARED, *[run.environment_file.name] * bool(_read_environment(run)))
        if not run.path.is_dir() or any(not (is_draft(p) or p.name.startswith(own)) for p in run.path.glob("*")):
            raise UserError(f"output_dir: {run.path} is not an empty folder; give a new one")


def _from_checkpoint(start: Start, path: Path, steps: int, layout: str, damaged: dict[Path, DamagedError]) -> Start:
    """Return the start at an intact checkpoint. Damaged ones after it are renamed, not deleted."""
    checkpoint = read_checkpoint(path)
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
    for bad, cause in damaged.items():
        log.warning("%s. It is set aside, and the run continues from %s.", cause, path.name)
        try:
            bad.replace(bad.with_suffix(f".{time.time_ns()}.damaged"))
        except OSError as error:
            raise _unwritable(start.run, error) from error
    return start._replace(checkpoint=path, step=step, global_batch=record["global_batch"])


def find_checkpoint(start: Start, launch: Launch) -> Start:
    """Find the newest intact checkpoint of a claimed run. Call it on every rank: each verifies its own part."""
    damaged, layout = dict[Path, DamagedError](), launch.hooks.layout(launch.ranks)
    for path in reversed(launch.led(start.run.checkpoints) if start.resumed else []):
        try:
            launch.divided(partial(read_checkpoint, path, True))
        except DamagedError as error:
            damaged[path] = error
        else:
            return launch.led(partial(_from_checkpoint, start, path, launch.settings.steps, layout, damaged))
    for newest in damaged.values():
        raise UserError(f"resume: {newest}, and there is no whole checkpoint before it; start a new run")
    return start


def _unwritable(run: RunDir, error: OSError) -> UserError:
    return UserError(f"output_dir: cannot write to {run.path} ({error.strerror}); free space or give another folder")


def claim(settings: RunSettings, held: ExitStack) -> Start:
    """Lock the directory for as long as `held` lasts."""
    start = choose(settings)
    run, named = start.run, start.resumed or settings.output_dir is not None
    try:
        run.path.mkdir(parents=True, exist_ok=named)
    except OSError as error:
        if named or not run.path.is_dir():
            raise _unwritable(run, error) from error
        return claim(settings, held)  # another job has taken this second's name
    try:
        held.enter_context(filelock.FileLock(run.path / _LOCK, timeout=5))
        if not start.resumed:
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
    return {"format": ENVIRONMENT_FORMAT, **machine, "job": _job(), **versions}


def _clear_attempt(run: RunDir) -> None:
    """Remove what an attempt that ended before its first checkpoint has written, and nothing else."""
    saved = run.read_config()
    samples = [*by_step(run.sample_dir, ".mp4").values(), run.comparison_file, run.sample_index_file, run.prompt_dir]
    others = [run.path / "starters", run.path / "wandb" / "run.json", run.log_file, run.report_file]
    for left in (*samples, *changes.annotations(run, saved["data"]), *others):
        discard(left)


def _resumed_config(run: RunDir, description: dict[str, Any]) -> dict[str, Any]:
    """Log what this resume changes, and return the new contents of config.yaml."""
    saved = run.read_config()
    for change in changes.changed(run, saved, description):
        log.info("Changed on this resume: %s.", change)
    if "format" not in _read_environment(run) and run.checkpoints():
        log.info("This run dates from before runs marked the checkpoints they stand on, so those it has now are kept.")
        for checkpoint in run.checkpoints():
            run.keep(checkpoint, "Another run may stand on it.")
    starters = {run.pinned(source): source for source in config.weights_in(saved["regime"]).values()}
    own = {
        key: changes.carried(saved[key], description[key], key, changes.is_not_default) for key in ("regime", "data")
    }
    return description | dict(config.with_weights(own, lambda source: starters.get(source, source)))


def _copy_annotations(start: Start, data: dict[str, Any]) -> None:
    """Copy the annotation files into the run. An outdated copy is kept, named by the last step that used it."""
    for copy, file in changes.edited(start.run, data).items():
        copy.replace(old := unused(copy.with_stem(f"{copy.stem}_until_step_{start.step}")))
        log.info("%s has changed, and is copied again. The earlier copy is now %s.", file, old)
    for copy, file in changes.annotations(start.run, data).items():
        if not copy.exists():
            with publishing(copy) as draft:
                shutil.copyfile(file, draft)


def write_data_paths(start: Start, description: dict[str, Any]) -> None:
    """Record the new data paths of a finished run, and leave the rest of its config as it was trained."""
    run, saved = start.run, start.run.read_config()
    if (moved := changes.with_data_paths(saved, description)) == saved:
        return
    for change in changes.changed(run, saved, moved):
        log.info("Changed on this resume: %s.", change)
    try:
        _copy_annotations(start, moved["data"])
        run.write_config(moved)
    except OSError as error:
        raise _unwritable(run, error) from error


def write(start: Start, description: dict[str, Any]) -> None:
    run = start.run
    try:
        for draft in filter(is_draft, list(run.checkpoint_dir.glob("*"))):  # only the holder of the lock writes there
            remove(draft)
        for folder in (run.sample_dir, run.path / "starters"):
            clear_abandoned(folder)
        if start.resumed:
            description = _resumed_config(run, description)
        elif run.exists():
            _clear_attempt(run)
        remove(run.summary_file)
        write_json(run.environment_file, _environment())
        run.write_config(description)
        _copy_annotations(start, description["data"])
        for key, source in config.weights_in(description["regime"]).items():
            keep_available(run, key, source)
    except OSError as error:
        raise _unwritable(run, error) from error
