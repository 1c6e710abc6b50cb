"""Video removal's targets, on a whole default run."""

import pytest

from tests.tiny import command, summary

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def test_holes_are_filled_better_than_by_a_mean_colour(tmp_path):
    command("run", "+experiment=removal", f"output_dir={tmp_path}")
    scores = {name.removeprefix("val/"): value for name, value in summary(tmp_path).items()}
    for baseline in ("input", "mean_fill"):
        assert scores["hole_psnr"] >= scores[f"hole_psnr_{baseline}"] + 5
        assert scores["flicker"] < scores[f"flicker_{baseline}"]
        assert scores["seam_error"] < scores[f"seam_error_{baseline}"]
    assert scores["outside_change"] == 0
