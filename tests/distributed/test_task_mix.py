"""Ranks on different tasks, gathered negatives and sharded target sets give what one process does."""

import itertools

import pytest

from lightning_video.methods.perceiver.data.order import TaskOrder
from tests.distributed.launching import (
    MAIN_STRATEGIES,
    assert_identical_runs,
    logged,
    on_two_ranks,
    run_cases,
    settings,
)
from tests.profiles.perceiver import TASKS, only
from tests.tiny import assert_same_weights, command, state, summary

pytestmark = [pytest.mark.multiprocess, pytest.mark.slow, pytest.mark.timeout(1800)]

SEED = 169
# The generic settings leave one task on; these put the others back, and validate only a few.
ALL = [*(f"data.tasks.{name}.sampling_weight=1" for name in TASKS), "regime.encoder.ema=null", f"seed={SEED}"]
QUIET = [f"++data.tasks.{name}.scenes.validation=0" for name in TASKS if name != "retrieval"]
ACCUMULATED = ["data.batch_size=2", "regime.accumulate=2"]
# For each case: its settings, and those with which one process has the same global batch.
CASES = {
    "routed": (
        [
            *ALL,
            *QUIET,
            "+data.tasks.vqa.shard_targets=false",
            "+data.tasks.mlm.batch_size=3",
            "regime.balance_weight=0.01",
            "model.experts={count:3,routing:context,capacity:{training:1}}",
        ],
        ACCUMULATED,
    ),
    "sharded": (
        [
            *ALL,
            *QUIET,
            "model.experts={count:3}",
            *(f"+data.tasks.{n}.shard_targets=true" for n in ("caption", "video_cls")),
        ],
        ACCUMULATED,
    ),
    "gathered": ([*ALL, *QUIET, *only("retrieval"), "steps=2", "regime.gather=true"], ["data.batch_size=4"]),
    "prompts": (
        [*ALL, *QUIET, "steps=2", "regime.encoder.prompts={deep:2,input:1,target:1,spe_bias:true}"],
        ACCUMULATED,
    ),
}


def line(case, root, *extra):
    found = settings("perceiver", None, *CASES[case][0], *extra)
    if case == "prompts":
        return [*(setting for setting in found if not setting.startswith("model.")), f"weights={root / 'sharded'}"]
    return found


def test_the_ranks_of_these_runs_differ_in_task():
    steps = [TaskOrder("weighted", [1] * len(TASKS), [], SEED, ranks=2).tasks(step) for step in range(4)]
    differing = {TASKS[task] for first, second in steps if first != second for task in first + second}
    assert {"mlm", "caption", "retrieval"} <= differing


def test_two_ranks_match_one_process_and_resume(tmp_path, subtests):
    cases = {}
    for case, (_, alone) in CASES.items():
        command("run", *line(case, tmp_path, *alone), f"output_dir={tmp_path / case}")
    for case, strategy in itertools.product(CASES, MAIN_STRATEGIES):
        run = tmp_path / f"{case}_{strategy}"
        arguments = line(case, tmp_path, *on_two_ranks(strategy), "checkpoint_every=3")
        cases[run.name] = {"arguments": [*arguments, f"output_dir={run}"]}
        if case == "sharded":
            cases[f"{run.name}_resumed"] = {
                "arguments": [f"resume={run}_resumed"],
                "rewind": [str(run), f"{run}_resumed"],
            }
    outcomes = run_cases(tmp_path, cases)[0]
    for case, strategy in itertools.product(CASES, MAIN_STRATEGIES):
        with subtests.test(f"{case} {strategy}"):
            run, reference = tmp_path / f"{case}_{strategy}", tmp_path / case
            assert outcomes[run.name]["status"] == 0, outcomes[run.name]["message"]
            ours, one = state(run), state(reference)
            print(f"{run.name}: weights differ by {max((ours[k] - one[k]).abs().max() for k in one):.1e}")
            assert_same_weights(run, reference, atol=1e-5)
            for row, expected in zip(
                [*logged(run), summary(run)], [*logged(reference), summary(reference)], strict=True
            ):
                # A rank that encodes half of a target set counts half of its tokens.
                names = [name for name in expected if case == "routed" or not name.endswith("_usage")]
                assert [row[n] for n in names] == pytest.approx([expected[n] for n in names], rel=1e-4, abs=1e-5)
            if case == "sharded":
                assert_identical_runs(tmp_path / f"{run.name}_resumed", run)
