"""Two ranks train what one process does on the same global batch, and resume exactly."""

import itertools

import pytest

import lightning_video as lv
from tests.distributed.launching import (
    MAIN_STRATEGIES,
    STRATEGIES,
    assert_close_runs,
    assert_identical_runs,
    on_two_ranks,
    run_cases,
    settings,
)
from tests.tiny import PROFILES, command, state

pytestmark = [pytest.mark.multiprocess, pytest.mark.timeout(1800)]


def variants():
    """Every experiment joins: with LoRA on a shared base and in full, the latter with accumulation."""
    for name, profile in PROFILES.items():
        if profile.roles and name != "dmd":
            strategies = [strategy for strategy in MAIN_STRATEGIES if strategy not in profile.inexact]
            yield pytest.param((name, strategies), id=name, marks=pytest.mark.slow)
    quick = ["ddp", "fsdp"]  # test_faults has the quick runs of DeepSpeed
    yield pytest.param(("dmd", quick), id="dmd")
    yield pytest.param(("dmd", [s for s in STRATEGIES if s not in quick]), id="dmd_others", marks=pytest.mark.slow)


@pytest.fixture(scope="module", params=list(variants()))
def runs(request, micro, tmp_path_factory):
    (experiment, strategies), root, cases = request.param, tmp_path_factory.mktemp("agreement"), {}
    modes = ["full"] if PROFILES[experiment].lora is None else ["lora", "full"]
    for mode in modes:
        command("run", *settings(experiment, micro, lora=mode == "lora"), f"output_dir={root / mode}")
        for strategy in strategies:
            split = ["data.batch_size=1", "regime.accumulate=2"] * (mode == "full")
            line, name = (
                settings(experiment, micro, *on_two_ranks(strategy), *split, lora=mode == "lora"),
                f"{mode}_{strategy}",
            )
            # Saving must change nothing. Step 3 is inside an epoch, and between two updates of a DMD student.
            cases[name] = {"arguments": [*line, "checkpoint_every=1", f"output_dir={root / name}"], "fault": "watched"}
            copy = f"{root / name}_resumed"
            cases[f"{name}_resumed"] = {"arguments": [f"resume={copy}"], "rewind": [str(root / name), copy]}
    return root, modes, strategies, run_cases(root, cases)


def test_two_ranks_match_one_process(runs, subtests):
    root, modes, strategies, outcomes = runs
    for mode, strategy in itertools.product(modes, strategies):
        with subtests.test(f"{mode} {strategy}"):
            first, second = (rank[f"{mode}_{strategy}"] for rank in outcomes)
            assert first["status"] == 0, first["message"]
            assert first["notes"]["timeouts"] == [120]
            assert_close_runs(root / f"{mode}_{strategy}", root / mode)
            ours, one = state(root / f"{mode}_{strategy}"), state(root / mode)
            print(f"{mode} {strategy}: weights differ by {max((ours[k] - one[k]).abs().max() for k in one):.1e}")
            if not strategy.startswith(("fsdp", "zero3")):
                assert first["notes"]["sum"] == second["notes"]["sum"]


def test_a_resume_is_exact(runs, subtests):
    root, modes, strategies, _ = runs
    for mode, strategy in itertools.product(modes, strategies):
        with subtests.test(f"{mode} {strategy}"):
            name = f"{mode}_{strategy}"
            assert "from step 3 to 4" in (root / f"{name}_resumed" / "run.log").read_text()
            assert_identical_runs(root / f"{name}_resumed", root / name)


def test_sharded_runs_never_hold_a_whole_transformer_and_export(runs):
    root, modes, strategies, outcomes = runs
    for strategy in {"fsdp", "zero3"} & set(strategies):
        regime = lv.load(root / f"{modes[0]}_{strategy}")
        assert list(regime.export(root / f"export_{strategy}").rglob("*.safetensors"))
        if regime.part.endswith("transformer"):
            assert all(rank[f"full_{strategy}"]["notes"]["most_held"] < 0.8 for rank in outcomes)
