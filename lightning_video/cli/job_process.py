"""Running a multi-rank sweep job in its own processes, so that a rank's failure does not end other jobs."""

import os
import re
import signal
import subprocess
import sys

from omegaconf import DictConfig

from lightning_video.cli.command import SWEEP_JOB
from lightning_video.core.errors import Stopped, UserError
from lightning_video.core.signals import STOP_SIGNALS
from lightning_video.core.sweep_dir import Job, SweepDir

_RANKS = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
_LAUNCHERS = ("TORCHELASTIC_RUN_ID", "LOCAL_RANK", "SLURM_NTASKS", "SUBMITIT_EXECUTOR")
_CONFIG_FLAGS = r"(?:^|\0)(--config-(?:dir|path|name)|-c[dpn])[\0=]([^\0]+)"


def is_leader() -> bool:
    return all(os.environ.get(name, "0") == "0" for name in _RANKS)


def shares_ranks() -> bool:
    """Whether this process is one of several that each go through the whole sweep."""
    ranks = os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_NTASKS") or 1
    return "SUBMITIT_EXECUTOR" not in os.environ and int(ranks) > 1


def needs_own_process(config: DictConfig) -> bool:
    launched = any(name in os.environ for name in _LAUNCHERS)
    return not (launched or config.dry_run) and config.trainer.devices != 1 and config.trainer.num_nodes == 1


def run_in_own_process(sweep: SweepDir, job: Job) -> None:
    flags = [part for pair in re.findall(_CONFIG_FLAGS, "\0".join(sys.argv[1:])) for part in pair]
    line = [sys.executable, "-m", "lightning_video.run", *flags, *job.overrides, "hydra.mode=RUN"]
    received: list[int] = []
    with subprocess.Popen(line, env=os.environ | {SWEEP_JOB: f"{job.number} {sweep.path}"}) as process:

        def forward(number: int, frame: object) -> None:
            received.append(number)
            process.send_signal(number)

        earlier = {number: signal.signal(number, forward) for number in STOP_SIGNALS}
        try:
            status = process.wait()
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
    if received or status - 128 in STOP_SIGNALS:
        raise Stopped("A signal stopped the sweep.", 128 + received[0] if received else status)
    if status:
        raise UserError(sweep.job(job.number).error or f"its process ended with status {status}; see its output")
