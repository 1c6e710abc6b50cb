"""Sweeps with two ranks a job."""

import signal

import pytest

from lightning_video.core.run_dir import RunDir
from lightning_video.core.sweep_dir import SweepDir
from tests.distributed.launching import assert_close_runs, free_port, settings, started, torchrun, wait_for
from tests.tiny import command

pytestmark = pytest.mark.multiprocess
RUN = ("-m", "lightning_video.run")
TWO = ("trainer.devices=2", "data.batch_size=2")


def only_sweep(folder):
    (path,) = folder.glob("runs/*/*")
    assert (path / "sweep.csv").exists()
    return SweepDir(path)


def test_a_job_on_two_ranks_equals_one_process_and_a_failed_job_stops_no_other(micro, tmp_path):
    line = settings("history", micro, *TWO, "regime.bare=7,0.5")
    with started(*RUN, *line, "-m", log=tmp_path / "log") as process:
        assert process.wait(300) == 1, (tmp_path / "log").read_text()
    sweep = only_sweep(tmp_path)
    failed, done = sweep.jobs()
    assert (failed.status, done.status) == ("failed", "done")
    assert "regime.bare=7" in failed.error
    command("run", *settings("history", micro), f"output_dir={tmp_path / 'one'}")
    assert_close_runs(sweep.path / "1", tmp_path / "one")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["own", "torchrun"])
def test_a_sweep_of_dmd_leaves_four_runs_and_the_table(launcher, micro, tmp_path):
    line = settings("dmd", micro, *TWO, "seed=0,1", "regime.teacher_guidance=0,1", "logger=wandb")
    launch = torchrun(free_port()) if launcher == "torchrun" else []
    with started(*launch, *RUN, "-m", *line, log=tmp_path / "log") as process:
        assert process.wait(580) == 0, (tmp_path / "log").read_text()
    sweep = only_sweep(tmp_path)
    assert [job.status for job in sweep.jobs()] == ["done"] * 4
    assert len({file.name for file in sweep.path.glob("*/wandb/offline-run-*/*.wandb")}) == 4
    assert (tmp_path / "log").read_text().count("job  seed  regime.teacher_guidance") == 1
    command("run", *settings("dmd", micro, "seed=1"), f"output_dir={tmp_path / 'one'}")
    assert_close_runs(sweep.path / "3", tmp_path / "one")


@pytest.mark.slow
def test_a_signal_saves_the_job_and_ends_the_sweep(micro, tmp_path):
    line = settings("history", micro, *TWO, "steps=100000", "seed=0,1")
    with started(*RUN, "-m", *line, log=tmp_path / "log") as process:
        wait_for(lambda: [m for m in tmp_path.glob("runs/*/*/0/metrics.csv") if "train" in m.read_text()], process)
        process.send_signal(signal.SIGTERM)
        assert process.wait(200) == 128 + signal.SIGTERM
    sweep = only_sweep(tmp_path)
    assert [job.status for job in sweep.jobs()] == ["unfinished"]
    assert RunDir(sweep.path / "0").checkpoints()
