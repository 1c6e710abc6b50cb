"""The targets of video and image removal, on whole default runs and scenes that they have never seen."""

import pytest

from tests.learning.test_demo import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("experiment", ["removal", "removal_image"])
def test_the_fill_beats_every_baseline_by_4_db(experiment, seed, tmp_path):
    scores, is_video = run(experiment, tmp_path, f"seed={seed}"), experiment == "removal"
    for baseline in ["input", "grey", "mean_fill", "interpolated"] + ["nearest_frame"] * is_video:
        assert scores["hole_psnr"] >= scores[f"hole_psnr_{baseline}"] + 4
    assert not is_video or scores["flicker"] < min(scores["flicker_input"], scores["flicker_mean_fill"])
    assert scores["outside_change"] == 0


def test_on_waves_the_seams_are_smoother_than_a_mean_colour_s(tmp_path):
    """On discs even the codec's copy of the truth is not."""
    scores = run("removal", tmp_path, "data.world=waves")
    for baseline in ("input", "mean_fill"):
        assert scores["hole_psnr"] >= scores[f"hole_psnr_{baseline}"] + 5
        assert scores["flicker"] < scores[f"flicker_{baseline}"]
        assert scores["seam_error"] < scores[f"seam_error_{baseline}"]
