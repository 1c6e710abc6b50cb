"""The shipped weights do what the docs say. `make learn` measures them on more samples."""

import pytest
import torch

import lightning_video as lv
from lightning_video.core.video_out import to_frames, write_video
from lightning_video.data.demo_world import BallClip
from lightning_video.metrics.ball import judge
from lightning_video.models.text import FrozenText
from lightning_video.options import TextEncoder


def pixels_of(video):
    return video.frames.permute(3, 0, 1, 2)[None] / 127.5 - 1


@pytest.mark.parametrize("starter", ["history", "pyramid"])
def test_starters_follow_prompts(starter):
    regime, prompts = lv.load(f"starter:{starter}"), [BallClip("test", n, 1).caption for n in (0, 4, 8, 9, 1, 5)]
    clips = [pixels_of(regime.generate(prompt, frames=18, seed=seed)) for seed, prompt in enumerate(prompts)]
    assert judge(torch.cat(clips), prompts).follows.sum() >= 5


@pytest.mark.parametrize("given", [1, 13])
def test_generation_continues_a_picture_or_a_clip(given, tmp_path):
    clip = BallClip("test", 4, 1)
    truth = clip.render(given + 9)
    write_video(tmp_path / "given", to_frames(truth[:, :given]), 16)
    result = pixels_of(lv.load("starter:history").generate(clip.caption, frames=9, input=tmp_path / "given"))[0]
    elsewhere = (truth[:, given:] - truth[:, given:].roll(20, -1)).square().mean()
    assert (result - truth[:, given:]).square().mean() < elsewhere / 4


def test_the_token_starters_keep_a_ball_of_the_prompt_s_colour(tmp_path):
    regime, clip = lv.load("starter:tokens"), BallClip("test", 4, 1)
    write_video(tmp_path / "first", to_frames(clip.render(1)), 16)
    clips = [pixels_of(regime.generate(clip.caption, input=given)) for given in (None, tmp_path / "first")]
    verdict = judge(torch.cat(clips), [clip.caption] * 2)
    assert (verdict.shape & verdict.colour).all()


def test_the_tokenizer_takes_any_text():
    text, caption = FrozenText(TextEncoder()), "Ein Bär, 海辺 🎈"
    tokens = text.tokenizer(caption).input_ids
    assert text.tokenizer.unk_token_id not in tokens
    assert text.tokenizer.decode(tokens, skip_special_tokens=True) == caption
    rows, count = text.encode(caption)
    assert (len(rows), count) == (text.length, len(tokens))
    assert text.encode("")[0].abs().sum() > 0
