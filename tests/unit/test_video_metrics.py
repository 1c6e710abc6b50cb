"""Each metric against a known answer, and on true clips beside spoiled ones."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.nn import functional as F
from torchmetrics.image.kid import poly_mmd

from lightning_video import metrics as m
from lightning_video.core.errors import UserError
from lightning_video.datasets.demo_world import BallClip
from lightning_video.media.video_out import to_frames
from tests.backbones import PREPROCESSING, tiny_clip, tiny_dino

CLIPS = [BallClip("metrics", number, 1, varied=True) for number in range(16)]
REAL, TRUE = (0.7 * torch.stack([clip.render(12) for clip in CLIPS])).chunk(2)
TEXTURE = F.interpolate(torch.rand(1, 3, 24, 24, generator=torch.Generator().manual_seed(0)), 128, mode="bicubic") - 0.5


def frozen(video):
    return video[:, :, :1].expand_as(video)


def flickering(video):
    return video + 0.2 * (-1) ** torch.arange(video.shape[2]).view(-1, 1, 1)


def oversaturated(video):
    grey = video.mean(1, keepdim=True)
    return (grey + 2.5 * (video - grey)).clamp(-1, 1)


SPOILS = [frozen, flickering, oversaturated]


def panning(dx, dy, frames=5):
    return torch.stack([TEXTURE[..., t * dy : t * dy + 64, t * dx : t * dx + 64] for t in range(frames)], 2)


def plain(*levels):
    """A grey clip with these 8-bit levels, one a frame."""
    return (torch.tensor(levels).view(1, 1, -1, 1, 1) / 127.5 - 1).expand(1, 3, -1, 16, 16)


def as_video(features):
    """A clip for each row, from which `first_row` reads it."""
    return features[:, None, None, None].expand(-1, 3, 1, 1, -1)


def first_row(video):
    return video[:, 0, 0, 0]


def distance(kind, features, real, other):
    metric = kind(features)
    metric.update(real, real=True)
    metric.update(other, real=False)
    return float(metric.compute())


@pytest.mark.parametrize(("dx", "dy"), [(0, 0), (1, 0), (0, 2), (3, 4)])
def test_motion_is_the_speed_of_a_pan_at_any_size(dx, dy):
    for video in (panning(dx, dy), F.interpolate(panning(dx, dy), (5, 160, 160), mode="trilinear")):
        assert m.MotionMagnitude(fps=24)(video) == pytest.approx(24 * math.hypot(dx, dy) / 64, rel=0.1, abs=1e-5)


def test_opposite_motions_do_not_cancel_and_flicker_is_no_motion():
    both = torch.cat([panning(2, 0), panning(2, 0).flip(2)], 4)
    assert m.MotionMagnitude(fps=64)(both) == pytest.approx(2, rel=0.1)
    assert m.MotionMagnitude()(flickering(frozen(TRUE))) < 0.01 * m.MotionMagnitude()(TRUE)


def test_flicker_is_what_is_taken_back():
    assert m.TemporalFlicker()(plain(*[100, 110] * 40)) == pytest.approx(10, rel=1e-4)
    assert m.TemporalFlicker()(plain(*[0] * 33, 68, *[0] * 36)) == pytest.approx(1, rel=1e-4)
    assert m.TemporalFlicker()(plain(0, 10, 20, 200, 200)) == 0
    assert m.TemporalFlicker()(flickering(TRUE)) > 50 * m.TemporalFlicker()(TRUE)


def test_seams():
    assert m.ChunkSeams(3)(plain(0, 2, 4, 14, 16, 18, 28)) == pytest.approx(5, rel=1e-4)
    assert m.ChunkSeams(3)(panning(2, 0)) == pytest.approx(1, abs=0.05)
    assert m.ChunkSeams(6)(frozen(TRUE)) == 1
    assert m.ChunkSeams(6)(torch.cat([TRUE[:, :, :6], REAL[:, :, 6:]], 2)) > 5


def test_saturation_and_sharpness():
    orange = torch.tensor([1.0, 0.0, -0.5]).view(1, 3, 1, 1, 1).expand(1, 3, 2, 4, 4)
    assert (m.ColourSaturation()(orange), m.ColourSaturation()(plain(9, 99))) == (0.75, 0)
    assert m.ColourSaturation()(oversaturated(TRUE)) > 2 * m.ColourSaturation()(TRUE)
    ramp = (torch.arange(16) * 4 / 127.5).expand(1, 3, 2, 16, 16)
    assert m.Sharpness()(ramp) == pytest.approx(4 / math.sqrt(2), rel=1e-4)
    assert m.Sharpness()(F.avg_pool3d(TRUE, (1, 7, 7), 1)) < 0.7 * m.Sharpness()(TRUE)


def test_psnr_and_ssim():
    assert m.Psnr()(plain(10, 101), plain(0, 100)) == pytest.approx(20 * math.log10(255) - 10, rel=1e-4)
    assert m.Psnr()(TRUE, TRUE) == 100
    assert m.Ssim()(TRUE[:1], TRUE[:1]) == pytest.approx(1, abs=1e-4)
    luminance = (2 * 0.2 * 0.4 + 1e-4) / (0.2**2 + 0.4**2 + 1e-4)  # all that is left of SSIM on plain pictures
    assert m.Ssim()(plain(51), plain(102)) == pytest.approx(luminance, rel=1e-3)
    true = TRUE[:2]
    for metric in (m.Psnr(), m.Ssim()):
        assert all(metric(true + 0.01, true) > metric(spoil(true), true) for spoil in SPOILS)


def test_diversity():
    clips = torch.cat([plain(level, level) for level in (0, 10, 40, 100)])
    assert m.Diversity()(clips) == pytest.approx((10 + 40 + 100 + 30 + 90 + 60) / 6, rel=1e-4)
    assert m.Diversity()(clips, ["a", "a", "b", "b"]) == pytest.approx((10 + 60) / 2, rel=1e-4)
    assert m.Diversity()(clips, list("abcd")).isnan()
    assert m.Diversity()(TRUE[:1].expand_as(TRUE)) == 0 < m.Diversity()(TRUE)


def test_the_distances_have_their_closed_forms():
    x, y = torch.randn(2, 40, 3, generator=torch.Generator().manual_seed(0)).double()
    moved = x.mean(0) + 2 * (x - x.mean(0)) + torch.tensor([3, 0, 4])  # |shift|^2 + (2 - 1)^2 trace(covariance)
    assert distance(m.FrechetDistance, first_row, as_video(x), as_video(moved)) == pytest.approx(25 + x.var(0).sum())
    assert distance(m.KernelDistance, first_row, as_video(x), as_video(y + 1)) == pytest.approx(poly_mmd(x, y + 1))
    zeros, ones = as_video(torch.zeros(2, 4)), as_video(torch.ones(5, 4))
    assert distance(m.KernelDistance, first_row, zeros, ones) == pytest.approx(1 + 2**3 - 2)
    with pytest.raises(UserError, match="2 or more of each"):
        distance(m.FrechetDistance, first_row, zeros, ones[:1])


def check_ranking(features):
    videos = {"real": REAL, "true": TRUE, **{spoil.__name__: spoil(TRUE) for spoil in SPOILS}}
    real, true, *spoiled = (as_video(features(video)) for video in videos.values())
    for kind in (m.FrechetDistance, m.KernelDistance):
        found = [distance(kind, first_row, real, each) for each in (true, *spoiled)]
        print(kind.__name__, dict(zip(list(videos)[1:], found, strict=True)))
        assert found[0] < min(found[1:])


def test_features_are_the_stock_model_s_on_pillow_s_pictures(tmp_path):
    features, video = m.VideoFeatures(tiny_dino(tmp_path)), TRUE[:1, :, :9, :48]
    pictures = [Image.fromarray(frame.numpy()).resize((48, 36), Image.BICUBIC) for frame in to_frames(video)[0]]
    pixels = np.stack(pictures)[1:, 2:34, 8:40] / 255
    pixels = torch.tensor((pixels - PREPROCESSING["image_mean"]) / PREPROCESSING["image_std"]).float().movedim(-1, 1)
    torch.testing.assert_close(features.pixels(video[0], range(1, 9)), pixels, atol=0.03, rtol=0)
    frames = transformers.Dinov2Model.from_pretrained(tmp_path)(features.pixels(video[0], range(1, 9))).pooler_output
    expected = torch.cat([frames.mean(0), (frames[1::2] - frames[::2]).abs().mean(0)])
    torch.testing.assert_close(features(video)[0], expected)
    assert features(frozen(video))[0, 16:].max() < 1e-5


def test_the_perceptual_distance_has_its_closed_form_and_sees_the_whole_frame(tmp_path):
    """Unit vectors at an angle of 60 degrees are 1 apart, whatever their lengths were."""
    one, other = (torch.tensor(colour).view(1, 3, 1, 1, 1) for colour in ([0.2, 0.2, 0.0], [0.0, 0.9, 0.9]))
    twice = m.PerceptualDistance(lambda clip: [clip.movedim(0, -1)] * 2)
    assert twice(one, other) == pytest.approx(2)
    distance, wide = m.PerceptualDistance(m.VideoFeatures(tiny_dino(tmp_path)).layers), TRUE[:1, :, :1, :16]
    marked = wide.clone()
    marked[..., :4] = 1  # which a centre crop would cut off
    assert distance(wide, wide) == 0 < distance(marked, wide)


@pytest.mark.slow
def test_dinov2_puts_true_clips_nearest_to_real_ones():
    fetch = "print(__import__('huggingface_hub').snapshot_download('facebook/dinov2-small', ignore_patterns='*.bin'))"
    fetched = subprocess.run(
        [sys.executable, "-c", fetch], env=os.environ | {"HF_HUB_OFFLINE": "0"}, capture_output=True, text=True
    )
    if fetched.returncode:
        pytest.skip("facebook/dinov2-small cannot be downloaded")
    check_ranking(m.VideoFeatures(fetched.stdout.strip()))


def test_text_similarity_is_the_judge_s_mean():
    def redness(video, captions):
        return video[:, 0].mean((1, 2, 3)) * torch.tensor([1.0 if "red" in caption else 0.0 for caption in captions])

    assert m.TextSimilarity(redness)(torch.cat([plain(255), plain(255)]), ["red", "blue"]) == 0.5
    with pytest.raises(UserError, match="one entry for each"):
        m.TextSimilarity(redness)(plain(255), "r")


def test_a_clip_judge_gives_the_stock_model_s_cosine(tmp_path):
    judge, still = m.ClipJudge(tiny_clip(tmp_path)), frozen(TRUE[:1])
    text = transformers.AutoTokenizer.from_pretrained(tmp_path)("a red ball", return_tensors="pt")
    model = transformers.CLIPModel.from_pretrained(tmp_path)
    logit = model(**text, pixel_values=judge.pixels(still[0], [0])).logits_per_text
    assert m.TextSimilarity(judge)(still, ["a red ball"]) == pytest.approx(
        (logit / model.logit_scale.exp()).item(), abs=1e-5
    )
    assert judge(still, ["a red ball"]) != judge(still, ["very " * 99])
    assert m.VideoFeatures(tmp_path)(still).shape == (1, 32)


def test_unfit_models_are_refused(tmp_path):
    with pytest.raises(UserError, match="both text and pictures"):
        m.ClipJudge(tiny_dino(tmp_path / "dino"))
    with pytest.raises(UserError, match="cannot be loaded"):
        m.VideoFeatures(tmp_path / "absent")
    for file in tiny_clip(tmp_path / "clip").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="tokenizer"):
        m.ClipJudge(tmp_path / "clip")
    (tmp_path / "dino" / "model.safetensors").replace(tmp_path / "clip" / "model.safetensors")
    with pytest.raises(UserError, match="would stay random"):
        m.VideoFeatures(tmp_path / "clip")


def test_drift_compares_the_first_and_the_last_15_percent():
    fading = torch.zeros(1, 3, 20, 16, 16)
    fading[:, 0] = torch.linspace(0.95, 0, 20).view(-1, 1, 1)  # chroma: 0.45 over three frames, and then 0.025
    drift = m.Drift(m.ColourSaturation())
    assert drift(torch.cat([fading, fading.flip(2)])) == pytest.approx(0.425)  # opposite drifts do not cancel
    assert drift(frozen(fading)) == 0
    assert drift.compute() == pytest.approx(2 * 0.425 / 3)
    assert m.Drift(m.Psnr())(plain(1, 50, 10), plain(0, 0, 0)) == pytest.approx(20, rel=1e-3)
    assert m.Drift(m.ChunkSeams(3))(plain(0, 2, 4, 6, 8, 10, 20, 22)) == pytest.approx(4, rel=1e-3)
    stopping = torch.cat([panning(2, 0), frozen(panning(2, 0))], 2)
    assert m.Drift(m.MotionMagnitude(fps=64))(stopping) == pytest.approx(2, rel=0.1)


def test_drift_of_a_set():
    drift = m.Drift(m.Diversity())
    drift.update(plain(0, 0, 0))
    drift.update(plain(30, 99, 10))
    assert drift.compute() == pytest.approx(20, rel=1e-4)
    drift.reset()
    assert drift(torch.cat([plain(0, 0), plain(5, 9)])) == drift.compute() == pytest.approx(4, rel=1e-4)
    drift = m.Drift(m.KernelDistance(first_row))
    drift.update(plain(127.5, 127.5).expand(2, -1, -1, -1, -1), real=True)
    drift.update(plain(127.5, 255).expand(2, -1, -1, -1, -1), real=False)
    assert drift.compute() == pytest.approx(7)


def test_short_clips_are_left_out_and_frames_of_bytes_refused():
    flicker = m.TemporalFlicker()
    for clip in (plain(0, 9), plain(0, 9, 0)):
        flicker.update(clip)
    assert flicker.compute() == pytest.approx(9, rel=1e-4)
    with pytest.raises(UserError, match=r"\[B, 3, T, H, W\]"):
        flicker.update(to_frames(TRUE))
