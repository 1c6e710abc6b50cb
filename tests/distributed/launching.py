"""Starting ranks on loopback, and comparing what they trained."""

import csv
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

from lightning_video.core.files import remove
from lightning_video.core.run_dir import RunDir
from tests.distributed.forking import forked
from tests.tiny import PROFILES, assert_same_weights, overrides, summary

ROOT = Path(__file__).parents[2]
STRATEGIES = {
    "ddp": ["strategy=ddp"],
    "fsdp": ["strategy=fsdp"],
    "zero1": ["strategy=deepspeed", "strategy.stage=1"],
    "zero2": ["strategy=deepspeed", "strategy.stage=2"],
    "zero3": ["strategy=deepspeed", "strategy.stage=3"],
    "zero2_offload": ["strategy=deepspeed", "strategy.stage=2", "strategy.offload=true"],
    "zero3_offload": ["strategy=deepspeed", "strategy.stage=3", "strategy.offload=true"],
}
MAIN_STRATEGIES = ["ddp", "fsdp", "zero2", "zero3"]


def settings(experiment, weights, *extra, lora=False):
    """Four steps on a global batch of four, with settings under which a mistake in scale or order shows.

    Adam's usual eps hides a gradient of the wrong size, and a clip that is never reached hides a wrong norm.
    """
    profile, own = PROFILES[experiment], ["steps=4", "data.batch_size=4", "+trainer.enable_progress_bar=false"]
    for index, role in enumerate(profile.roles):
        own += [f"++regime.{role}.{key}" for key in ("optim.eps=1e-3", "optim.lr=1e-3", "optim.warmup=0")]
        own += [f"++regime.{role}.optim.{key}" for key in (f"clip={0.02 * (1 + 9 * index)}", "weight_decay=0.1")]
    adapter = [*profile.lora, "lora={rank:3,alpha:9}"] if lora else []
    return overrides(experiment, *own, *adapter, *profile.agreement(weights), *extra)


def on_two_ranks(strategy):
    return [*STRATEGIES[strategy], "strategy.timeout=120", "trainer.devices=2", "data.batch_size=2"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(accelerator="cpu"):
    own = {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": accelerator, "PYTHONPATH": str(ROOT)}
    return os.environ | own | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})


@contextmanager
def started(*arguments, log, accelerator="cpu"):
    """A Python process in a group of its own, which is killed on the way out."""
    line = [sys.executable, *map(str, arguments)]
    with log.open("a") as file:
        process = subprocess.Popen(
            line, stdout=file, stderr=file, env=environment(accelerator), cwd=log.parent, start_new_session=True
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()  # torchrun's ranks are in groups of their own, and it ends them
            with suppress(subprocess.TimeoutExpired):
                process.wait(40)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def torchrun(port, nodes=1, node=0, each=2):
    place = [f"--nnodes={nodes}", f"--node-rank={node}", f"--nproc-per-node={each}"]
    return ["-m", "torch.distributed.run", *place, "--master-addr=127.0.0.1", f"--master-port={port}"]


def forked_ranks(script, *arguments, log, port=None, **place):
    _, *line = torchrun(port or free_port(), **place)
    return forked(*line, "--start-method=fork", "--run-path", script, *arguments, environment=environment(), log=log)


def run_cases(folder, cases, nodes=1, each=2, timeout=1500):
    """Run the cases in order, in one launch. Returns each rank's outcomes."""
    plan, port, log = folder / "plan.json", free_port(), folder / "ranks.log"
    plan.write_text(json.dumps(cases))
    with ExitStack() as stack:
        start = partial(forked_ranks, Path(__file__).with_name("ranks.py"), plan, log=log, port=port, nodes=nodes)
        waits = [stack.enter_context(start(node=node, each=each)) for node in range(nodes)]
        statuses = [wait(timeout) for wait in waits]
    assert not any(statuses), log.read_text()[-6000:]
    return [json.loads((folder / f"plan_rank{rank}.json").read_text()) for rank in range(nodes * each)]


def wait_for(condition, process, seconds=240, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert process.poll() is None, "the process has ended"
        assert time.monotonic() < deadline, "the process hangs"
        time.sleep(pause)
    return found


def rewind(run, copy):
    """A copy of a finished run as it was before its last checkpoint."""
    remove(RunDir(shutil.copytree(run, copy)).checkpoints()[-1])
    (copy / "summary.json").unlink()


def logged(folder):
    rows = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    return [{name: float(value) for name, value in row.items() if value} for row in rows if row["train/loss"]]


def assert_close_runs(run, reference):
    """Weights, averages, losses, gradient norms and scores agree to 1e-5."""
    assert_same_weights(run, reference, atol=1e-5)
    for row, expected in zip([*logged(run), summary(run)], [*logged(reference), summary(reference)], strict=True):
        assert row == pytest.approx(expected, rel=1e-5, abs=1e-5)


def assert_identical_runs(run, reference):
    assert_same_weights(run, reference)
    assert logged(run) == logged(reference)
    assert summary(run) == summary(reference)
