"""Ranks that split each sample's tokens train what one process does, and resume exactly or on another split."""

import os
from unittest import mock

import pytest
import torch

from tests import variants
from tests.distributed import plain_ranks
from tests.distributed.launching import (
    STRATEGIES,
    assert_close_runs,
    assert_identical_runs,
    free_port,
    run_cases,
    settings,
    started,
    torchrun,
)
from tests.distributed.test_helios_options import OPTIONS
from tests.distributed.test_variants import exact
from tests.tiny import command

pytestmark = [pytest.mark.slow, pytest.mark.multiprocess, pytest.mark.timeout(1800)]
SPLIT = ["strategy.sequence=2", "strategy.timeout=120"]


def _wan(name, folder):
    """A frame of the 5B model is then one token, which leaves the second rank only padding."""
    (folder := folder / f"{name}_inputs").mkdir()
    line = variants.tuning(name, folder, *exact("transformer"), "data.size=[32,32]")
    return [each for each in line if not each.startswith(("output_dir=", "trainer.limit_val_batches"))]


def check(folder, subtests, lines, splits, resumes, **launch):
    """Run each of `splits` as (line, settings), and each of `resumes` as (run, settings) from before its last save."""
    cases = {
        name: {"arguments": [*lines[of], *own, f"output_dir={folder / name}"]} for name, (of, own) in splits.items()
    }
    for name, (of, own) in resumes.items():
        cases[name] = {"arguments": [f"resume={folder / name}", *own], "rewind": [str(folder / of), str(folder / name)]}
    outcomes = run_cases(folder, cases, **launch)
    assert not {name: case["message"] for rank in outcomes for name, case in rank.items() if case["status"]}
    for name, line in lines.items():
        command("run", *line, f"output_dir={folder / name}")
    for name, (of, _) in splits.items():
        with subtests.test(name):
            assert "to a sample" in (folder / name / "run.log").read_text()
            assert_close_runs(folder / name, folder / of)
    for name, (of, own) in resumes.items():
        with subtests.test(name):
            assert "from step 3 to 4" in (folder / name / "run.log").read_text()
            (assert_close_runs if own else assert_identical_runs)(folder / name, folder / of)


def test_two_ranks(micro, tmp_path, subtests):
    lines = {
        "dmd": settings("dmd", micro, "checkpoint_every=3"),
        "history": settings("history", micro, *OPTIONS["history"], "checkpoint_every=3", lora=True),
        "scm": settings("scm", micro, lora=True),
        "removal": settings("removal", micro, lora=True),
        **{name: _wan(name, tmp_path) for name in ("wan22_ti2v", "wan21_i2v", "wan22_t2v")},
    }
    kinds = {"dmd": ["ddp"], "history": ["fsdp", "zero3"], "wan22_t2v": ["fsdp"]}
    splits = {
        f"{name}_{kind}": (name, [*STRATEGIES.get(kind, []), *SPLIT, "trainer.devices=2"])
        for name in lines
        for kind in kinds.get(name, ["default"])
    }
    resumes = {"again": ("dmd_ddp", []), "unsplit": ("history_fsdp", ["strategy.sequence=1"])}
    check(tmp_path, subtests, lines, splits, resumes)


def test_two_by_two_ranks_with_fsdp(micro, tmp_path, subtests):
    """On two nodes, so that hybrid sharding writes two shards where plain FSDP writes four."""
    lines = {"dmd": settings("dmd", micro, "checkpoint_every=3")}
    four = ["strategy=fsdp", *SPLIT, "trainer.devices=2", "trainer.num_nodes=2", "data.batch_size=2"]
    resumes = {
        "again": ("split", []),
        "wider": ("split", ["strategy.sequence=4", "strategy.hybrid=true"]),
        "regrown": ("hybrid", ["strategy.sequence=1", "strategy.hybrid=false"]),
    }
    splits = {"split": ("dmd", four), "hybrid": ("dmd", [*four, "strategy.hybrid=true"])}
    check(tmp_path, subtests, lines, splits, resumes, nodes=2)
    alone = ["strategy=single", "trainer.devices=1", "trainer.num_nodes=1"]
    for name in ("again", "dmd"):
        command("run", f"resume={tmp_path / name}", "steps=5", *alone)
    assert_close_runs(tmp_path / "again", tmp_path / "dmd")


def test_a_plain_trainer_fits_on_a_user_s_loader_and_samples(micro, tmp_path):
    with started(
        *torchrun(free_port()), "-m", "tests.distributed.plain_ranks", micro, "found", log=tmp_path / "log"
    ) as ranks:
        assert ranks.wait(600) == 0, (tmp_path / "log").read_text()[-3000:]
    with mock.patch.dict(os.environ):
        one = plain_ranks.results(micro)
    for found in (torch.load(tmp_path / f"found_{rank}.pt") for rank in range(2)):
        torch.testing.assert_close(found["weights"], one["weights"], atol=1e-5, rtol=0)
        torch.testing.assert_close(found["frames"], one["frames"], atol=1, rtol=0)
        assert found["rows"] == one["rows"] / 2
