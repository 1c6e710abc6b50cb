"""LDR's targets, on whole runs."""

import pytest

from lightning_video.methods.ldr.phyworld import TASKS
from tests.learning.test_demo import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
LONGER = [
    "steps=1500",
    "data.mirror=0",
    "regime.predictor.optim.kind=muon",
    "regime.predictor.optim.decay={start:600,end:1500}",
]


@pytest.mark.parametrize("seed", range(3))
def test_a_rebound_is_predicted_better_than_by_extrapolation(seed, tmp_path):
    scores = run("ldr", tmp_path, f"seed={seed}")
    for kind in ("id", "ood"):
        assert scores[f"{kind}_pos"] <= 0.7 * scores[f"{kind}_pos_extrapolated"]
        assert scores[f"{kind}_lost"] < 0.02


@pytest.mark.parametrize("seed", range(5))
def test_uniform_motion_is_extrapolated(seed, tmp_path):
    scores = run("ldr_uniform", tmp_path, f"seed={seed}")
    for kind in ("id", "ood"):
        assert scores[f"{kind}_pos_centred"] < 0.25 < 1 < scores[f"{kind}_pos_centred_repeat_last"]
        assert scores[f"{kind}_lost"] == scores[f"{kind}_lost_true_frames"]


@pytest.mark.parametrize("task", TASKS[1:5])
def test_each_task_beats_repeating_the_last_frame(task, tmp_path):
    scores = run("ldr_uniform", tmp_path, f"data.tasks=[{task}]", *LONGER * (task == "collision"))
    for kind in ("id", "ood"):
        assert scores[f"{kind}_pos_centred"] < 0.75 * scores[f"{kind}_pos_centred_repeat_last"]
        assert scores[f"{kind}_lost"] < 0.02
