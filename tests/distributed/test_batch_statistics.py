"""BatchNorm, adaptive weights and Muon need the whole batch or whole matrices, and two ranks still match one."""

import pytest

from tests.distributed.launching import (
    MAIN_STRATEGIES,
    assert_identical_runs,
    logged,
    on_two_ranks,
    run_cases,
)
from tests.profiles.removal_image import SMALL, teacher_beside
from tests.tiny import assert_same_weights, command, overrides, state, summary

pytestmark = [pytest.mark.multiprocess, pytest.mark.slow, pytest.mark.timeout(1800)]


def settings(teacher, kind, *extra):
    optim = [f"++regime.student.optim.{key}" for key in (f"kind={kind}", "eps=1e-3", "lr=1e-3", "warmup=0", "clip=0.1")]
    return overrides(
        "removal_image",
        *(*SMALL, *optim, "steps=3", "data.batch_size=4", "data.foreground=0.5", "+trainer.enable_progress_bar=false"),
        *(f"teacher={teacher}", "regime.distillation.weight=0.5", "regime.distillation.features.student=[1]"),
        *("regime.distillation.features.teacher=[1]", "regime.perceptual={weight:0.5}"),
        *("regime.student.recompute=true", "regime.student.ema={decay:0.5}", *extra),
    )


def assert_close_runs(run, reference):
    """BatchNorm magnifies rounding: in one process, the thread count alone moves the first gradient norm by 5e-5."""
    assert_same_weights(run, reference, atol=1e-5)
    for name, expected in logged(reference)[0].items():
        assert logged(run)[0][name] == pytest.approx(expected, rel=1e-4 if name.endswith("grad_norm") else 1e-5)
    for row, expected in zip([*logged(run), summary(run)], [*logged(reference), summary(reference)], strict=True):
        assert row == pytest.approx(expected, rel=1e-3)


def test_two_ranks_match_one_process_and_resume(micro, tmp_path, subtests):
    teacher, cases = teacher_beside(micro), {}
    kinds = {strategy: "adamw" if strategy.startswith("zero") else "muon_moebius" for strategy in MAIN_STRATEGIES}
    for kind in set(kinds.values()):
        command("run", *settings(teacher, kind), f"output_dir={tmp_path / kind}")
    for strategy, kind in kinds.items():
        line, run = settings(teacher, kind, *on_two_ranks(strategy)), tmp_path / strategy
        cases[strategy] = {"arguments": [*line, "checkpoint_every=1", f"output_dir={run}"]}
        cases[f"{strategy}_resumed"] = {"arguments": [f"resume={run}_resumed"], "rewind": [str(run), f"{run}_resumed"]}
    outcomes = run_cases(tmp_path, cases)[0]
    for strategy, kind in kinds.items():
        with subtests.test(strategy):
            assert outcomes[strategy]["status"] == 0, outcomes[strategy]["message"]
            ours, one = state(tmp_path / strategy), state(tmp_path / kind)
            print(f"{strategy}: weights differ by {max((ours[k] - one[k]).abs().max() for k in one):.1e}")
            assert_identical_runs(tmp_path / f"{strategy}_resumed", tmp_path / strategy)
            assert_close_runs(tmp_path / strategy, tmp_path / kind)
