"""Hydra's multirun: each job's directory and record, and the table at the end."""

import gc
import json
import math
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from lightning_video.cli.command import SWEEP_JOB, explained, fail, literal, long_lived, quoted
from lightning_video.cli.job_process import is_leader, needs_own_process, run_in_own_process, shares_ranks
from lightning_video.core.errors import Stopped, UserError
from lightning_video.core.files import absolute, is_taken
from lightning_video.core.sweep_dir import Job, SweepDir


class _ActiveSweep(NamedTuple):
    sweep: SweepDir
    scratch: tempfile.TemporaryDirectory[str] | None  # replaces its folder in a dry run, and on all ranks but 0


_active: list[_ActiveSweep] = []  # the sweeps that this process has started


class JobError(UserError):
    """A job has failed, and its record says why. Raising it lets the other jobs run."""


def _check_search(config: DictConfig) -> None:
    if "optuna" not in config.hydra.sweeper._target_:
        return
    if config.objective is None:
        fail("Optuna needs a score to go by; add objective=val/<name>, and hydra.sweeper.direction")
    if config.dry_run:
        fail("a dry run gives Optuna no score; check one job without -m and the sweeper")
    alone = config.trainer.devices == 1 and config.trainer.num_nodes == 1
    if not alone and "submitit" not in config.hydra.launcher._target_:
        fail("Optuna cannot run on several local ranks; set trainer.devices=1, or use hydra/launcher=submitit_slurm")


class Beginning(Callback):
    """Checks a sweep and fixes its directory. It exits on an error, since Hydra turns exceptions into warnings."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        _check_search(config)
        sweep = SweepDir(absolute(config.hydra.sweep.dir))
        requeued = "SLURM_RESTART_COUNT" in os.environ and (sweep.jobs() or (sweep.path / "multirun.yaml").exists())
        if is_leader() and is_taken(sweep.path) and not requeued:
            fail(f"output_dir: {sweep.path} is not an empty folder; give a new one")
        dry = config.dry_run and "submitit" not in config.hydra.launcher._target_
        scratch = tempfile.TemporaryDirectory() if dry or not is_leader() else None
        sweep = sweep if scratch is None else SweepDir(Path(scratch.name))
        _active.append(_ActiveSweep(sweep, scratch))
        # Pin the directory, or each job's freshly composed config would name it after its own experiment.
        config.hydra.sweep.dir = literal(str(sweep.path))
        config.hydra.overrides.hydra.append(literal(f"hydra.sweep.dir={quoted(str(sweep.path))}"))


def _train(config: DictConfig, job_dir: Path | None, sweep: Path | None) -> Path:
    with nullcontext() if "lightning_video.cli.experiment" in sys.modules else long_lived():
        from lightning_video.cli.experiment import run_experiment

    return run_experiment(config, HydraConfig.get().overrides.task, job_dir, sweep)


def _objective(config: DictConfig, run: Path) -> float | None:
    if config.objective is None or config.dry_run:
        return None
    scores = json.loads((run / "summary.json").read_bytes())
    if config.objective not in scores:
        raise UserError(f"objective={config.objective} was not scored at the end; see the run's log, or train longer")
    if not math.isfinite(scores[config.objective]):  # Optuna would end its search
        raise UserError(f"objective={config.objective} is not finite; the run has diverged, so lower its learning rate")
    return float(scores[config.objective])


def _redacted(override: str) -> str:
    """Redact a logger's arguments, which may hold an API key, since a sweep's report gets shared."""
    return re.sub(r"(?s)^(\+*logger(?:\.[^=]+(?<!_target_)=|=(?=\{))).*", r"\1<not recorded>", override)


def _cause(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, HydraException | OmegaConfBaseException):
        return explained(error)
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"


def _in_own_process(config: DictConfig, sweep: SweepDir, number: int) -> None:
    """Run one rank of a job. The first rank to fail records the cause; the others only fail as a result."""
    try:
        _train(config, sweep.path / sweep.job(number).run, sweep.path)
    except Exception as error:
        cause = _cause(error)
        if (job := sweep.job(number)).error is None:
            sweep.record(job._replace(status="failed", error=cause))
        raise SystemExit(1) from None


def run_job(config: DictConfig) -> float | None:
    hydra = HydraConfig.get()
    if SWEEP_JOB in os.environ:
        number, _, folder = os.environ[SWEEP_JOB].partition(" ")
        _in_own_process(config, SweepDir(Path(folder)), int(number))
        return None
    if hydra.mode != RunMode.MULTIRUN:
        if "optuna" in hydra.sweeper._target_:
            raise UserError("a sweeper has no effect on a single run; add -m")
        run = _train(config, None, None)
        return _objective(config, run) if is_leader() else None

    sweep = SweepDir(absolute(Path(hydra.runtime.cwd, hydra.sweep.dir)))
    run, leader = absolute(config.resume or hydra.runtime.output_dir), is_leader()
    place = run.relative_to(sweep.path) if run.is_relative_to(sweep.path) else run
    typed, ends_all = list(hydra.overrides.task), False
    job = Job(int(hydra.job.num), list(map(_redacted, typed)), str(place), objective=config.objective)
    if leader:
        if job.overrides != typed:
            (sweep.path / "multirun.yaml").unlink(missing_ok=True)  # it holds the unredacted overrides
        sweep.record(job)
        print(f"\nJob {job.number}: {' '.join(job.overrides)}", flush=True)
    try:
        if needs_own_process(config):
            run_in_own_process(sweep, job._replace(overrides=typed))
        else:
            _train(config, run, sweep.path)
        score = _objective(config, run) if leader else None
        job = job._replace(status="done")
    except Stopped:
        if leader and (run / "summary.json").exists():
            sweep.record(job._replace(status="done"))
        raise
    except Exception as error:  # not re-raised: Hydra would keep it, and with it the job's tensors
        job = job._replace(status="failed", error=_cause(error))
        ends_all = shares_ranks() and not isinstance(error, UserError)  # the other ranks may be waiting for this one
    gc.collect()
    if leader:
        sweep.record(job)
    if job.error is None:
        return score
    if ends_all:
        fail(f"job {job.number} failed on one of the ranks that all jobs share: {job.error}")
    print(f"Job {job.number} failed: {job.error}", file=sys.stderr)
    raise JobError(f"job {job.number} failed")


def _report(sweep: SweepDir, scratch: tempfile.TemporaryDirectory[str] | None) -> None:
    if scratch is not None:
        scratch.cleanup()
    elif sweep.jobs():
        from lightning_video.reports.sweep import write_sweep_report

        print(f"\n{write_sweep_report(sweep)}\n\nReport:  {sweep.path / 'report.html'}\nResults: {sweep.path}")


@contextmanager
def reporting_sweep() -> Iterator[None]:
    """Report on the sweep however it ends. Hydra has no hook for one that ends with a failure."""
    try:
        yield
    except ValueError:
        if not (_active and (jobs := _active[-1].sweep.jobs()) and all(job.error for job in jobs)):
            raise
        fail("every job failed")  # Optuna raises when it has no best trial
    finally:
        if _active:
            _report(*_active.pop())
