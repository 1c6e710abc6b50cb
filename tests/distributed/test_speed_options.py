"""A budget for activations and compiled blocks change no result, under any strategy that takes them."""

import pytest

from tests.distributed.launching import MAIN_STRATEGIES, assert_close_runs, on_two_ranks, run_cases, settings
from tests.tiny import command

pytestmark = [pytest.mark.slow, pytest.mark.multiprocess, pytest.mark.timeout(1800)]

BUDGET = "regime.transformer.recompute={keep_gb:4e-4}"  # less than both blocks need
COMPILED = "+regime.transformer.compile=true"


@pytest.fixture
def line(micro, tmp_path):
    def arguments(name, *extra):
        own = ["steps=2", "regime.bare=0", "+trainer.limit_val_batches=0", f"output_dir={tmp_path / name}"]
        return settings("history", micro, *own, *extra, lora=True)

    return arguments


def test_ranks_with_unequal_free_memory_match_one_plain_process(line, tmp_path, subtests):
    ranks = {strategy: on_two_ranks(strategy) for strategy in MAIN_STRATEGIES}
    ranks["split"] = [*on_two_ranks("fsdp"), "strategy.sequence=2", "data.batch_size=4"]
    blocks, auto = "++lora.targets=[blocks]", "regime.transformer.recompute=auto"
    cases = {
        n: {"arguments": line(n, *own, blocks, auto), "fault": "free_memory_on_rank_1"} for n, own in ranks.items()
    }
    outcomes, _ = run_cases(tmp_path, cases)
    command("run", *line("one", blocks, "regime.transformer.recompute=false"))
    for name, outcome in outcomes.items():
        with subtests.test(name):
            assert outcome["status"] == 0, outcome["message"]
            assert_close_runs(tmp_path / name, tmp_path / "one")


def test_two_ranks_match_one_plain_process(line, tmp_path, subtests):
    cases = {}
    for strategy in MAIN_STRATEGIES:
        extra = [*on_two_ranks(strategy), BUDGET, *[COMPILED] * (strategy != "zero3")]
        cases[strategy] = {"arguments": line(strategy, *extra), "fault": "long_caption_on_rank_1"}
    cases["refused"] = {"arguments": line("refused", *on_two_ranks("zero3"), COMPILED)}
    outcomes, others = run_cases(tmp_path, cases)
    command("run", *line("one", "regime.transformer.recompute=false"))
    for strategy in MAIN_STRATEGIES:
        with subtests.test(strategy):
            assert outcomes[strategy]["status"] == 0, outcomes[strategy]["message"]
            assert outcomes[strategy]["notes"]["kept"] == others[strategy]["notes"]["kept"]
            assert outcomes[strategy]["notes"]["kept"][0] == 2  # the attention of both blocks
            assert_close_runs(tmp_path / strategy, tmp_path / "one")
    assert "compile would skip the hooks" in outcomes["refused"]["message"]
