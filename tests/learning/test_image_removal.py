"""The default run of image removal, on scenes that it has never seen."""

import pytest

from tests.tiny import command, summary

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_the_fill_beats_the_input_and_a_mean_colour_by_5_db(tmp_path):
    command("run", "+experiment=removal_image", f"output_dir={tmp_path}")
    scores = summary(tmp_path)
    assert scores["val/hole_psnr"] >= 5 + max(scores["val/hole_psnr_input"], scores["val/hole_psnr_mean_fill"])
    assert scores["val/outside_change"] == 0
