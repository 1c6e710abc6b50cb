"""The token stages' targets, on whole default runs."""

import pytest
import torch

import lightning_video as lv
from lightning_video.datasets.demo_world import FPS, BallClip
from lightning_video.diffusion.flow import psnr
from lightning_video.media.video_out import to_frames, write_video
from tests.contracts.test_starters import pixels_of
from tests.learning.test_demo import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def test_the_tokenizer(tmp_path):
    assert run("tokens_tokenizer", tmp_path)["psnr"] > 33


def test_the_image_stage(tmp_path):
    assert run("tokens_image", tmp_path)["shows_prompt"] >= 0.9


def test_generated_clips_follow_their_prompts(tmp_path):
    scores = run("tokens", tmp_path)
    assert scores["follows_prompt"] >= 0.9 > 0.2 > scores["follows_prompt_before"]
    assert scores["start_spread"] >= 0.1


def test_interpolation_beats_repeating_and_blending(tmp_path):
    scores = run("tokens_interpolation", tmp_path)
    assert scores["psnr"] > max(scores["psnr_repeat"], scores["psnr_blend"], scores["psnr_before"])


@pytest.mark.parametrize("step", [2, 4])
def test_the_starter_raises_the_rate_of_a_video_file(step, tmp_path):
    """Without a prompt, and by one round and two."""
    regime, scores = lv.load("starter:tokens_interpolation"), []
    new = torch.arange(9) % step > 0
    before, share = (torch.arange(9) // step * step)[new], (torch.arange(9) % step / step)[new, None, None]
    for number in range(12):
        truth = BallClip("test", number, 1).render(9)[None]
        write_video(tmp_path / "slow.mp4", to_frames(truth[0, :, ::step]), FPS / step)
        made = pixels_of(regime.generate(input=tmp_path / "slow.mp4"))[:, :, new]
        blend = torch.lerp(truth[:, :, before], truth[:, :, before + step], share)
        scores.append(torch.cat([psnr(each, truth[:, :, new]) for each in (made, truth[:, :, before], blend)]))
    ours, repeated, blended = torch.stack(scores).mean(0).tolist()
    print(f"from {FPS / step:g} fps: {ours:.1f} dB, repeating {repeated:.1f}, blending {blended:.1f}")
    assert ours > max(repeated, blended)
