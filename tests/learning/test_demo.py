"""The demo's targets, on whole default runs."""

import itertools

import pytest
import torch

import lightning_video as lv
from lightning_video.core.batches import Text
from lightning_video.core.demo import CAPTIONS
from lightning_video.core.draws import Draws
from lightning_video.metrics import FollowsPrompt
from tests.tiny import command, summary

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def run(experiment, folder, *extra):
    command("run", f"+experiment={experiment}", f"output_dir={folder}", *extra)
    return {name.removeprefix("val/"): value for name, value in summary(folder).items()}


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_distillation(seed, tmp_path):
    scores = run("dmd", tmp_path, f"seed={seed}")
    assert scores["calls_teacher"] <= 40
    assert scores["follows_prompt_teacher"] >= 0.95
    assert scores["calls"] == scores["calls_before"] <= scores["calls_teacher"] / 5
    assert scores["follows_prompt"] >= 0.85
    assert scores["follows_prompt"] >= scores["follows_prompt_before"] + 0.2
    assert scores["start_spread"] >= 0.1
    assert "collapse" not in (tmp_path / "run.log").read_text()


def test_a_collapsed_student_sets_off_the_warning(tmp_path):
    run("dmd", tmp_path, "steps=60", "data.validation_clips=24", "regime.student.optim.lr=3e-3")
    assert "shows a collapse (mode collapse)" in (tmp_path / "run.log").read_text()


@torch.no_grad()
def test_the_twentieth_chunk_still_follows_its_prompt():
    regime, captions = lv.load("starter:history").cpu(), list(CAPTIONS) * 8
    text, negative = (Text.cat([regime.result.embedded(c) for c in each]) for each in (captions, [""] * len(captions)))
    history = regime.window.empty(torch.empty(len(captions), *regime.shape))
    chunks = regime.chunks("transformer", regime.sampler, history, text, negative, Draws((0,), range(len(captions))))
    share = FollowsPrompt()(regime.codec.decode(next(itertools.islice(chunks, 19, None))), captions)
    print(f"the 20th chunk follows its prompt in {share:.0%} of {len(captions)} rollouts")
    assert share >= 0.9


def test_pyramid_training_teaches_a_history_model_the_stages(tmp_path):
    scores = run("pyramid", tmp_path)
    assert scores["follows_prompt"] >= scores["follows_prompt_before"] + 0.3


def test_ode_regression_prepares_a_student_for_few_steps(tmp_path):
    scores = run("ode", tmp_path)
    assert scores["follows_prompt"] >= scores["follows_prompt_before"] + 0.2


def test_history_learns_from_random_weights(tmp_path):
    scores = run("history_starter", tmp_path)
    assert scores["follows_prompt"] >= 0.95


@pytest.mark.parametrize("experiment", ["autoencoder", "footage_autoencoder"])
def test_the_autoencoder_beats_its_baselines(experiment, tmp_path):
    scores = run(experiment, tmp_path)
    assert scores["psnr"] >= max(scores["psnr_mean_colour"] + 5, scores["psnr_resized"] + 3)
