"""The consistency experiments learn, as they are shipped, on three seeds that they were not tuned on."""

import pytest

from tests.tiny import command, summary

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
SEEDS = [1, 2, 3]


def scores(experiment, seed, folder, *extra):
    command("run", f"+experiment={experiment}", f"seed={seed}", f"output_dir={folder}", *extra)
    found = {name.removeprefix("val/"): value for name, value in summary(folder).items()}
    print(experiment, seed, {name: round(value, 3) for name, value in found.items()})
    return found


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("experiment", ["rcm", "anyflow"])
def test_four_calls_follow_prompts_and_keep_the_teacher_s_spread(experiment, seed, tmp_path):
    found = scores(experiment, seed, tmp_path)
    assert found["calls"] == 4
    assert found["follows_prompt"] >= 0.9
    # Of 96 even starts, the emptiest quadrant holds 20%, with a standard deviation of 2.5 points.
    assert found["start_spread"] >= found["start_spread_teacher"] - 0.07
    assert found["diversity_ratio"] >= 0.9
    if experiment == "anyflow":
        assert found["follows_prompt_at_16"] >= found["follows_prompt"]


@pytest.mark.parametrize(
    ("experiment", "weights", "seed"),
    [*((name, "wan", seed) for name in ("dcm", "scm") for seed in SEEDS), ("dcm", "history", 1)],
)
def test_it_clearly_beats_its_start_at_the_same_calls(experiment, weights, seed, tmp_path):
    found = scores(experiment, seed, tmp_path, f"weights=starter:{weights}")
    assert found["follows_prompt_at_2"] >= found["follows_prompt_at_2_before"] + 0.4
    assert found["follows_prompt"] >= max(found["follows_prompt_before"] + 0.1, 0.85)
