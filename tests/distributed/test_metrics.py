"""Metrics agree with one process when ranks have unequal shares, or none."""

import json
from contextlib import ExitStack

import pytest

from tests.distributed.launching import started


@pytest.mark.multiprocess
def test_two_ranks_give_the_scores_of_one_process(tmp_path):
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    with ExitStack() as stack:
        lines = [
            ("-W", "ignore", "-m", "tests.distributed.metric_ranks", rank, tmp_path / "store") for rank in range(2)
        ]
        ranks = [stack.enter_context(started(*line, log=log)) for line, log in zip(lines, logs, strict=True)]
        assert not any(rank.wait(300) for rank in ranks), logs[0].read_text() + logs[1].read_text()
    for log in logs:
        alone, *shared = json.loads(log.read_text().splitlines()[-1])
        assert len(alone) == 22
        assert shared == [pytest.approx(alone, rel=1e-6)] * 3
