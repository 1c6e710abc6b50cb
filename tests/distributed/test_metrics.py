"""Metrics agree with one process when ranks have unequal shares, or none."""

import json
from contextlib import ExitStack
from functools import partial

import pytest

from tests.distributed.forking import forked
from tests.distributed.launching import environment


@pytest.mark.multiprocess
def test_two_ranks_give_the_scores_of_one_process(tmp_path):
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    with ExitStack() as stack:
        start = partial(forked, "tests.distributed.metric_ranks", environment=environment())
        waits = [stack.enter_context(start(rank, tmp_path / "store", log=log)) for rank, log in enumerate(logs)]
        assert not any(wait(300) for wait in waits), logs[0].read_text() + logs[1].read_text()
    for log in logs:
        alone, *shared = json.loads(log.read_text().splitlines()[-1])
        assert len(alone) == 22
        assert shared == [pytest.approx(alone, rel=1e-6)] * 3
