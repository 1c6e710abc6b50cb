"""What the consistency regimes are built with: by the presets at Wan 1.3B's size, and by `from_pretrained`."""

from unittest import mock

import pytest

from lightning_video import options as o
from lightning_video import regimes
from tests.tiny import PROFILES, command

WAN = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"


def preset(method, *extra):
    found, name = [], f"{method}_1_3b"
    with mock.patch("lightning_video.cli.experiment.train", lambda *objects: found.extend(objects)):
        command("run", f"+experiment={name}", *PROFILES[name].dry_run, *extra)
    regime, source, *_ = found
    assert (regime.window.chunk, tuple(source.size)) == (21, (480, 832))
    return regime


def test_dcm_has_the_settings_of_causal_forcing():
    regime = preset("dcm")
    student = regime.roles["student"]
    assert (regime.form, regime.levels, regime.shift, regime.teacher_scale) == ("flow", 48, 5, 3)
    assert (student.optim.betas, student.ema.decay) == ((0, 0.999), 0.99)
    assert student.optim.rate(0) == student.optim.rate(5000) == 2e-6


@pytest.mark.parametrize(("method", "rates"), [("scm", {"student": 2e-6}), ("rcm", {"student": 2e-6, "critic": 4e-7})])
def test_scm_and_rcm_have_the_settings_of_rcm(method, rates):
    regime = preset(method)
    assert (regime.scm, regime.teacher_scale) == (o.Scm(mean=0.7, std=1.6, warmup=1000), 5)
    assert regime.roles["student"].ema == o.PowerEma(width=0.1)
    assert method == "scm" or (regime.ratio, regime.shift) == (5, 5)
    for role, lr in rates.items():
        assert regime.roles[role].optim == o.Optim(lr=lr, betas=(0, 0.999), weight_decay=0.01, clip=None, warmup=100)


def test_anyflow_has_the_settings_of_both_stages():
    regime = preset("anyflow")
    student, critic, start = regime.roles["student"], regime.roles["critic"], regime.dmd_start
    assert (regime.guidance, regime.teacher_scale, regime.step, regime.caption_dropout) == (3, 4, 0.005, 0.1)
    assert (start, student.lora.rank, student.optim.betas, student.optim.warmup) == (6000, 256, (0.9, 0.95), 1000)
    rates = student.optim.rate(start - 1), student.optim.rate(start), critic.optim.rate(0)
    assert rates == pytest.approx((5e-5, 2e-6, 2e-6))


def test_from_pretrained_takes_the_published_length():
    assert regimes.RCMRegime.from_pretrained(WAN).window.chunk == 21


def test_from_pretrained_gives_the_teacher_and_the_critic_the_student_s_base():
    settings = {"base_loras": ["look.safetensors:0.8"], "frozen_dtype": "bfloat16", "recompute": True}
    roles = regimes.RCMRegime.from_pretrained("starter:wan", lora=o.Lora(rank=2), **settings).roles
    assert roles["critic"] == roles["student"]
    assert roles["teacher"].base_loras == roles["student"].base_loras != ()
