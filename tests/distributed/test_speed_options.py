"""A budget for activations and compiled blocks change no result, under any strategy that takes them."""

import pytest

from tests.distributed.launching import MAIN_STRATEGIES, assert_close_runs, on_two_ranks, run_cases, settings
from tests.tiny import command

pytestmark = [pytest.mark.slow, pytest.mark.multiprocess, pytest.mark.timeout(1800)]

BUDGET = "regime.transformer.recompute={keep_gb:4e-4}"  # one of the two blocks
COMPILED = "+regime.transformer.compile=true"


def test_two_ranks_match_one_plain_process(micro, tmp_path, subtests):
    def line(name, *extra):
        own = ["steps=2", "regime.bare=0", "+trainer.limit_val_batches=0", f"output_dir={tmp_path / name}"]
        return settings("history", micro, *own, *extra, lora=True)

    cases = {}
    for strategy in MAIN_STRATEGIES:
        extra = [*on_two_ranks(strategy), BUDGET, *[COMPILED] * (strategy != "zero3")]
        cases[strategy] = {"arguments": line(strategy, *extra), "fault": "long_caption_on_rank_1"}
    cases["refused"] = {"arguments": line("refused", *on_two_ranks("zero3"), COMPILED)}
    outcomes, _ = run_cases(tmp_path, cases)
    command("run", *line("one", "regime.transformer.recompute=false"))
    for strategy in MAIN_STRATEGIES:
        with subtests.test(strategy):
            assert outcomes[strategy]["status"] == 0, outcomes[strategy]["message"]
            assert outcomes[strategy]["notes"]["kept"] == [1, 1]
            assert_close_runs(tmp_path / strategy, tmp_path / "one")
    assert "compile would skip the hooks" in outcomes["refused"]["message"]
