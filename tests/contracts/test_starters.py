"""The shipped weights do what the docs say. `make learn` measures them on more samples."""

import itertools

import pytest
import torch

import lightning_video as lv
from lightning_video.backbones.codec import Codec, FrozenCodec
from lightning_video.backbones.text import FrozenText
from lightning_video.core.run_dir import STARTERS
from lightning_video.datasets.demo_world import BallClip
from lightning_video.datasets.photo_world import WHOLE, PhotoClip
from lightning_video.diffusion.flow import psnr
from lightning_video.media.video_in import fitted, frames_at
from lightning_video.media.video_out import to_frames, write_video
from lightning_video.methods.tokens.tokenizers import FrameTokenizer
from lightning_video.options import TextEncoder
from lightning_video.scoring.ball import judge
from tests.tiny import FOOTAGE, command


def pixels_of(video):
    return video.frames.permute(3, 0, 1, 2)[None] / 127.5 - 1


@pytest.mark.parametrize("starter", ["history", "pyramid", "wan"])
def test_starters_follow_prompts(starter):
    regime, prompts = lv.load(f"starter:{starter}"), [BallClip("test", n, 1).caption for n in (0, 4, 8, 9, 1, 5)]
    clips = [
        pixels_of(regime.generate(prompt, frames=9 if starter == "wan" else 18, seed=seed))
        for seed, prompt in enumerate(prompts)
    ]
    assert judge(torch.cat(clips), prompts).follows.sum() >= 5


def test_every_starter_is_under_6_mb():
    sizes = {path.name: sum(file.stat().st_size for file in path.rglob("*")) for path in STARTERS.iterdir()}
    assert max(sizes.values()) < 6e6, sizes


def test_the_footage_codec_gains_3_db_on_real_clips(helios_samples):
    for path in (helios_samples / "footage" / "videos").iterdir():
        frames = [fitted(frame, 96, 160) for frame in itertools.islice(frames_at(path, 24), 18)]
        chunks = torch.stack(torch.stack(frames, 1).split(9, 1))
        codecs = (FrozenCodec(Codec(weights=f"starter:{name}")) for name in ("autoencoder", "footage_autoencoder"))
        old, new = (psnr(codec.decode(codec.encode(chunks, None)), chunks).mean() for codec in codecs)
        assert new > old + 3


def test_the_footage_starter_draws_the_photograph_that_it_is_asked_for():
    true = torch.stack([PhotoClip("test", number, 1, (96, 128), whole=True).render(9) for number in range(5)])
    made = pixels_of(lv.load("starter:footage").generate(WHOLE[0], frames=9))
    scores = psnr(made, true)
    assert scores[0] > max(*scores[1:], psnr(true[:1].mean((2, 3, 4), keepdim=True), true[:1])) + 3


def test_the_wan_experiments_need_no_other_setting_on_the_starter(tmp_path):
    for experiment, path in (("wan", FOOTAGE / "captions"), ("wan_dmd", FOOTAGE / "captions" / "crlf.txt")):
        line = [f"+experiment={experiment}", "weights=starter:wan", f"data.path={path}", "steps=1"]
        command("run", *line, "trainer.limit_val_batches=0", f"output_dir={tmp_path / experiment}")
        regime = lv.load(tmp_path / experiment)
        assert (*regime.clip_format, regime.window.chunk, regime.text.negative) == (64, 64, 16, 3, "")
    video = lv.load(tmp_path / "wan").generate(prompt := "a red ball moves left")
    assert judge(pixels_of(video), [prompt]).follows.all()


@pytest.mark.parametrize("given", [1, 13])
def test_generation_continues_a_picture_or_a_clip(given, tmp_path):
    clip = BallClip("test", 4, 1)
    truth = clip.render(given + 9)
    write_video(tmp_path / "given", to_frames(truth[:, :given]), 16)
    result = pixels_of(lv.load("starter:history").generate(clip.caption, frames=9, input=tmp_path / "given"))[0]
    elsewhere = (truth[:, given:] - truth[:, given:].roll(20, -1)).square().mean()
    assert (result - truth[:, given:]).square().mean() < elsewhere / 4


def test_the_token_starters_follow_a_prompt_and_a_first_frame(tmp_path):
    regime, clips, made = lv.load("starter:tokens"), [BallClip("test", n, 1) for n in (0, 4, 8, 9, 1, 5)], []
    for seed, clip in enumerate(clips):
        write_video(tmp_path / str(seed), to_frames(clip.render(1)), 16)
        given = tmp_path / str(seed) if seed % 2 else None
        made.append(pixels_of(regime.generate(clip.caption, input=given, seed=seed)))
    assert judge(torch.cat(made), [clip.caption for clip in clips]).follows.sum() >= 4


def test_the_starter_s_codes_can_be_moved():
    codec = FrameTokenizer("starter:tokens_tokenizer")
    frames = torch.stack([BallClip("test", n, 1).render(1) for n in range(12)])
    moved = codec.encode(frames)[:, 0].roll((3, 5), (-2, -1)).flatten(2).long()
    assert psnr(codec.decode(moved, (8, 8)), frames.roll((24, 40), (-2, -1))).mean() > 31


def test_the_tokenizer_takes_any_text():
    text, caption = FrozenText(TextEncoder()), "Ein Bär, 海辺 🎈"
    tokens = text.tokenizer(caption).input_ids
    assert text.tokenizer.unk_token_id not in tokens
    assert text.tokenizer.decode(tokens, skip_special_tokens=True) == caption
    rows, count = text.encode(caption)
    assert (len(rows), count) == (text.length, len(tokens))
    assert text.encode("")[0].abs().sum() > 0
