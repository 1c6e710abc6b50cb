"""The ratios to the teacher, the warning, and the best checkpoint."""

import json
import math
from unittest import mock

import pytest
import torch

import lightning_video as lv
from lightning_video.core.draws import Draws
from lightning_video.engine.collapse import collapses, ratios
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


def test_a_student_that_ignores_its_noise_is_caught_although_its_prompts_differ(tmp_path):
    chunks = DMDRegime.chunks

    def deaf(self, role, sampler, history, text, negative, draws, **settings):
        draws = Draws((0,), draws.samples) if role == "student" and self.global_step else draws
        return chunks(self, role, sampler, history, text, negative, draws, **settings)

    with mock.patch.object(DMDRegime, "chunks", deaf):
        run = train("dmd", tmp_path, "steps=1", "data=folder", f"data.path={FOOTAGE / 'captions'}")
    assert summary(run)["val/diversity_ratio"] == 0 < summary(run)["val/diversity_ratio_before"]
    assert "At step 1, the student has collapsed (mode collapse)" in (run / "run.log").read_text()


def test_the_best_student_is_kept_and_opened(tmp_path, refusal):
    """The student is first updated at step 1, with a rate that spoils it further at each update."""
    spoil = ["regime.student.optim.lr=3e-3", "regime.student.ema=null", "regime.ratio=1", "regime.gan=null"]
    run = train("dmd", tmp_path / "run", "validate_every=1", "keep_last=1", "data.validation_clips=3", *spoil)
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


def test_distillation_runs_without_held_out_clips(tmp_path):
    run = train("dmd", tmp_path, "steps=1", "data=folder", f"data.path={FOOTAGE / 'captions'}", "data.validation=0")
    assert "no checkpoint is the best" in (run / "run.log").read_text()
