"""The ratios to the teacher, the warning, and the best checkpoint."""

import json
import math
import re
from unittest import mock

import pytest
import torch

import lightning_video as lv
from lightning_video.core.draws import Draws
from lightning_video.datasets.demo_world import BallClip
from lightning_video.media.video_out import to_frames, write_video
from lightning_video.methods.distill.collapse import collapses, ratios
from lightning_video.methods.latent import LatentRegime
from lightning_video.regimes import DMDRegime
from tests.tiny import FOOTAGE, command, summary, train

TEACHER = {"motion": 0.2, "saturation": 0.1, "diversity": 40.0, "sharpness": 9.0}


def warnings(teacher=TEACHER, **student):
    scores = {f"val/{name}": value for name, value in ratios(teacher | student, teacher).items()}
    return list(collapses(scores, {"": "less", "blur": "more"}))


def test_the_gap_is_the_mean_log_ratio():
    found = ratios(TEACHER | {"motion": 0.1, "sharpness": 18.0}, TEACHER)
    assert list(found.values()) == pytest.approx([0.5, 1, 1, 2, 2 * math.log(2) / 4])
    judged = ratios(TEACHER | {"follows_prompt": 0.4}, TEACHER | {"follows_prompt": 0.8})
    assert judged["teacher_gap"] == pytest.approx(math.log(2) / 5)


@pytest.mark.parametrize(
    ("name", "student"),
    {
        "frozen motion": {"motion": 0.0},
        "erratic motion": {"motion": 0.6},
        "oversaturation": {"saturation": 0.16},
        "washed-out colour": {"saturation": 0.04},
        "mode collapse": {"diversity": 15.0},
        "blur": {"sharpness": 4.0},
        "noise": {"sharpness": 30.0},
        "not finite": {"saturation": math.nan},
    }.items(),
)
def test_each_collapse_is_named(name, student):
    (warning,) = warnings(**student)
    assert name in warning
    assert warning.endswith("Try more." if name == "blur" else "Try less.")


def test_a_still_grey_teacher_raises_no_alarm():
    assert not warnings(motion=0.15, saturation=0.12)
    assert not warnings(TEACHER | {"motion": 0.004, "saturation": 0.0}, motion=0.0, saturation=0.01)


@pytest.mark.slow
def test_a_student_that_comes_to_ignore_its_noise_is_caught_and_the_one_before_is_the_best(tmp_path, refusal):
    """On footage, where each held-out clip has a caption of its own, so that samples differ all the same."""
    for clip in (BallClip("footage", number, 2) for number in range(3)):
        write_video(tmp_path / "clips" / f"{clip.number}.mp4", to_frames(clip.render(18)), 16)
        (tmp_path / "clips" / f"{clip.number}.txt").write_text(clip.caption)
    chunks, footage = DMDRegime.chunks, ["data=folder", f"data.path={tmp_path / 'clips'}", "data.validation=0.5"]

    def deaf(self, role, sampler, history, text, negative, draws, **settings):
        draws = Draws((0,), draws.samples) if self.global_step == 2 else draws
        return chunks(self, role, sampler, history, text, negative, draws, **settings)

    with mock.patch.object(DMDRegime, "chunks", deaf):
        run = train("dmd", tmp_path / "run", "validate_every=1", "keep_last=1", "regime.ratio=1", *footage)
    assert summary(run)["val/diversity_ratio"] == 0
    (warning,) = [line for line in (run / "run.log").read_text().splitlines() if "collapse (" in line]
    assert "At step 2, the student shows a collapse (mode collapse)" in warning

    best, last = json.loads((run / "checkpoints" / "best.json").read_text()), summary(run)
    assert (best["checkpoint"], best["metric"]) == ("step_00000001.ckpt", "val/teacher_gap")
    assert lv.load(f"{run}@best").scores.values["val/teacher_gap"] == best["value"] < last["val/teacher_gap"]

    sources = (f"{run}@best", run / "checkpoints" / best["checkpoint"], run)
    named, chosen, newest = (lv.load(source).generate("a", frames=1).frames for source in sources)
    assert torch.equal(named, chosen)
    assert not torch.equal(named, newest)
    command("export", f"run={run}@best")
    assert f"{best['value']:.4g}" in (run / "export" / "README.md").read_text()
    assert "no best checkpoint" in refusal("generate", "run=starter:history@best", "prompt=a")


@pytest.mark.slow
def test_distillation_runs_without_held_out_clips(tmp_path):
    run = train("dmd", tmp_path, "steps=1", "data=folder", f"data.path={FOOTAGE / 'captions'}", "data.validation=0")
    assert "no checkpoint is the best" in (run / "run.log").read_text()


@pytest.mark.parametrize(
    "experiment",
    ["dmd", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ode", "dcm", "scm", "rcm", "anyflow"))],
)
def test_frozen_and_oversaturated_samples_are_named(experiment, tmp_path):
    sampled = LatentRegime._sampled

    def spoiled(self, role, *arguments):
        video = sampled(self, role, *arguments)
        return (
            video[:, :, :1].expand_as(video) + torch.tensor([0.3, 0, 0]).view(3, 1, 1, 1) if self.global_step else video
        )

    sharp = ["regime.sampler.steps=4" if experiment == "anyflow" else "regime.sampler.timesteps=[1000,750,500,250]"]
    sharp = [] if experiment in ("dmd", "ode") else [*sharp, "regime.teacher_sampler.steps=4"]
    with mock.patch.object(LatentRegime, "_sampled", spoiled):
        log = (train(experiment, tmp_path, "steps=1", *sharp) / "run.log").read_text()
    assert re.findall(r"collapse \((.+?)\)", log) == ["frozen motion", "oversaturation"]
