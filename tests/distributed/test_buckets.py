"""Uneven buckets: ranks must share out the cache's work, take the same batches, and train as one process does."""

import pytest

from lightning_video.core.run_dir import RunDir
from tests.distributed.launching import (
    assert_close_runs,
    assert_identical_runs,
    on_two_ranks,
    run_cases,
    settings,
    started,
)
from tests.made_footage import mixed_folder
from tests.tiny import command, summary

pytestmark = [pytest.mark.slow, pytest.mark.multiprocess, pytest.mark.timeout(1800)]
STRATEGIES = ["ddp", "fsdp", "zero3"]


def test_two_ranks_equal_one_process_and_resume_exactly(micro, tmp_path):
    # The held-out chunks fall three and one into two buckets, and every bucket is smaller than the global batch.
    own = ["data=folder", f"data.path={mixed_folder(tmp_path / 'clips')}", "data.validation=0.3"]
    own += ["data.validation_batch_size=1", "regime.sampler.steps=1", "steps=6", "checkpoint_every=3"]
    cases = {}
    for name in STRATEGIES:
        line = settings("history", micro, *own, *on_two_ranks(name), f"data.cache={tmp_path / 'shared'}")
        cases[name] = {"arguments": [*line, f"output_dir={tmp_path / name}"]}
    cases["again"] = {
        "rewind": [str(tmp_path / n) for n in ("ddp", "again")],
        "arguments": [f"resume={tmp_path}/again"],
    }
    assert [case["status"] for rank in run_cases(tmp_path, cases) for case in rank.values()] == [0] * 8
    command("run", *settings("history", micro, *own), f"output_dir={tmp_path / 'one'}")
    assert "val/loss" in summary(tmp_path / "one")
    for name in STRATEGIES:
        assert_close_runs(tmp_path / name, tmp_path / "one")
    assert_identical_runs(tmp_path / "again", tmp_path / "ddp")


ONE_RANK_LOSES = """
import runpy
from lightning_video.core.errors import UserError
from lightning_video.datasets.clips import Samples

def read(self, place, read=Samples.__getitem__):
    if self.order is not None and place == 11:  # of the second rank, in the third step
        raise UserError("a sample is lost")
    return read(self, place)

Samples.__getitem__ = read
runpy.run_module("lightning_video.run", run_name="__main__")
"""


def test_all_ranks_save_and_end_when_one_cannot_read_its_batch(micro, tmp_path):
    (script := tmp_path / "losing.py").write_text(ONE_RANK_LOSES)
    line = [*settings("history", micro, *on_two_ranks("fsdp")), f"output_dir={tmp_path}/run"]
    with started(script, *line, log=tmp_path / "log") as process:
        assert process.wait(300) == 1
    log = (tmp_path / "log").read_text()
    assert "a sample is lost. The run is saved at step 2" in log
    assert "Traceback" not in log
    assert RunDir(tmp_path / "run").checkpoint()["global_step"] == 2


def test_prepare_splits_its_work_over_ranks(tmp_path, caplog):
    line = [f"data.path={mixed_folder(tmp_path / 'clips')}", f"data.cache={tmp_path}/cache", "trainer.accelerator=cpu"]
    line += [f"output_dir={tmp_path}/report"]
    with started("-m", "lightning_video.prepare", *line, "trainer.devices=2", log=tmp_path / "log") as process:
        assert process.wait(300) == 0, (tmp_path / "log").read_text()
    assert "Encoded 3 clips and 4 captions on this rank" in (tmp_path / "log").read_text()
    command("prepare", *line)
    assert "Encoded 0 clips and 0 captions" in caplog.text
