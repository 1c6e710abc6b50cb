import json

import pytest

from tests.distributed.launching import assert_identical_runs, on_two_ranks, settings, started

pytestmark = [pytest.mark.slow, pytest.mark.multiprocess, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_twenty_kills_lose_nothing(ranks, micro, tmp_path):
    line = settings("dmd", micro, "steps=120", "checkpoint_every=1", *on_two_ranks("fsdp") * (ranks - 1))
    log, killed, whole = tmp_path / "log", tmp_path / "killed", tmp_path / "whole"
    with started("-m", "tests.distributed.killer", killed, ranks, *line, log=log) as process:
        assert process.wait(1500) == 0, log.read_text()[-3000:]
    with started("-m", "lightning_video.run", *line, f"output_dir={whole}", log=log) as process:
        assert process.wait(900) == 0
    during = json.loads((tmp_path / "kills.json").read_text())["during_a_save"]
    print(f"{during} of 20 kills left half a checkpoint")
    assert during >= 3
    assert_identical_runs(killed, whole)
    assert not list(killed.rglob(".partial-*"))
