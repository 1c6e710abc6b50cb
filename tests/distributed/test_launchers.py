"""The ways to start ranks: `trainer.devices`, torchrun on two nodes, and submitit."""

import os
import signal

import psutil
import pytest

from lightning_video.core.run_dir import RunDir
from tests.distributed.launching import (
    MAIN_STRATEGIES,
    assert_close_runs,
    assert_identical_runs,
    on_two_ranks,
    run_cases,
    settings,
    started,
    wait_for,
)
from tests.tiny import command, summary

pytestmark = pytest.mark.multiprocess
RUN = ("-m", "lightning_video.run")


def slow_but(fast):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name != fast)) for name in MAIN_STRATEGIES]


@pytest.mark.parametrize("strategy", slow_but("fsdp"))
def test_an_exception_on_one_rank_ends_all(strategy, micro, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "exception_on_rank_1")
    line = settings("history", micro, *on_two_ranks(strategy), "strategy.timeout=3000", "+trainer.limit_val_batches=0")
    with started("-m", "tests.distributed.faulty", *line, log=tmp_path / "log") as process:
        assert process.wait(300) != 0
    assert "ZeroDivisionError" in (tmp_path / "log").read_text()
    assert len(list(tmp_path.glob("runs/history/*"))) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_to_every_rank_and_loader_worker_saves(number, micro, tmp_path):
    endless = ["steps=100000", "data.workers=1", f"output_dir={tmp_path / 'run'}"]
    line = settings("history", micro, *on_two_ranks("fsdp"), *endless)
    with started(*RUN, *line, log=tmp_path / "log") as process:
        metrics = tmp_path / "run" / "metrics.csv"
        wait_for(lambda: metrics.exists() and "train/loss" in metrics.read_text(), process)
        os.killpg(process.pid, number)
        assert process.wait(120) == 128 + number
    assert len(RunDir(tmp_path / "run").checkpoints()) == 1
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("each", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_two_nodes_train_and_resume_with_hybrid_sharding(each, micro, tmp_path):
    nodes = ["strategy=fsdp", "strategy.hybrid=true", "trainer.num_nodes=2", f"trainer.devices={each}"]
    line = settings("dmd", micro, *nodes, f"data.batch_size={2 // each}", "checkpoint_every=3", "strategy.timeout=120")
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    cases = {
        "whole": {"arguments": [*line, f"output_dir={whole}"], "fault": "watched"},
        "resumed": {"arguments": [f"resume={resumed}"], "rewind": [str(whole), str(resumed)]},
    }
    outcomes = run_cases(tmp_path, cases, nodes=2, each=each, timeout=500)
    assert outcomes[0]["whole"]["notes"]["timeouts"] == [120, 120]
    command("run", *settings("dmd", micro), f"output_dir={tmp_path / 'one'}")
    assert_close_runs(whole, tmp_path / "one")
    assert_identical_runs(resumed, whole)
    assert len(list(RunDir(whole).checkpoints()[-1].glob("shard_*"))) == each


def test_submitit_requeues_into_the_same_directory(micro, tmp_path):
    line = settings("history", micro, "steps=60")
    with started(*RUN, "-m", *line, "hydra/launcher=submitit_local", log=tmp_path / "log") as process:
        (metrics,) = wait_for(
            lambda: [m for m in tmp_path.glob("runs/*/*/0/metrics.csv") if "train" in m.read_text()], process
        )
        (job,) = (p for p in psutil.Process(process.pid).children(True) if "submitit.core._submit" in p.cmdline())
        job.send_signal(signal.SIGUSR2)
        assert process.wait(300) == 0, (tmp_path / "log").read_text()
    log = metrics.with_name("run.log").read_text()
    assert "SIGUSR2 stopped the run" in log
    assert log.count("Training history") == 2 > log.count("from step 0 ")
    assert len(list(tmp_path.glob("runs/**/run.log"))) == 1
    command("run", *line, f"output_dir={tmp_path / 'one'}")
    assert_identical_runs(metrics.parent, tmp_path / "one")
    assert summary(metrics.parent)["step"] == 60
