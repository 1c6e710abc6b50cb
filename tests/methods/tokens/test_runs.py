"""The token stages through the commands, at a 2x2 grid."""

import json

import lightning
import numpy as np
import pytest
import torch

import lightning_video as lv
from lightning_video import data, regimes
from lightning_video.backbones.stored import open_weights
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.run_dir import RunDir
from lightning_video.data import DemoWorld, read_video
from lightning_video.datasets.demo_world import BallClip
from lightning_video.media.video_out import to_frames, write_video
from lightning_video.methods.tokens.sampling import Decoder, TokenSampler
from lightning_video.methods.tokens.tokenizers import FrameTokenizer
from lightning_video.methods.tokens.transformer import PART, is_temporal
from lightning_video.regimes import TokenRegime
from tests.made_footage import captioned
from tests.profiles.tokens import FIVE_FRAMES, image_model_beside, interpolator_beside, tokenizer_beside
from tests.tiny import FOOTAGE, PROFILES, assert_same_weights, command, overrides, summary, train

FULL = ["regime.frames=5", "regime.durations=[1.0]", "regime.sets=1"]
FOLDER = ["data=folder", f"data.path={FOOTAGE / 'captions'}"]


@pytest.fixture(scope="module")
def micro(tmp_path_factory):
    return tmp_path_factory.mktemp("tokens")


@pytest.fixture(scope="module")
def line(micro):
    return [f"weights={image_model_beside(micro)}", f"regime.interpolator.weights={interpolator_beside(micro)}", *FULL]


@pytest.fixture(scope="module")
def run(micro, line):
    return train("tokens", micro / "run", *line, "regime.transformer.optim.weight_decay=0.5")


def tensors(source):
    return {name: read() for name, read in open_weights(str(source), PART).tensors.items()}


def test_only_the_temporal_channel_trains_and_it_is_copied_once(micro, line, run, tmp_path):
    image, trained = tensors(image_model_beside(micro)), tensors(run)
    start = tensors(train("tokens", tmp_path / "start", *line, "steps=0"))
    assert set(image) == {name for name in trained if not is_temporal(name)}
    assert all(torch.equal(trained[name], value) for name, value in image.items())
    assert not any(torch.equal(trained[name], start[name]) for name in filter(is_temporal, trained))
    assert torch.equal(start["blocks.2.temporal_qkv.weight"], image["blocks.2.spatial_qkv.weight"])
    assert torch.equal(start["extra_position_table"], image["position_table"][-4:].repeat(4, 1))
    assert not start["blocks.1.mix"].any()
    assert start["blocks.1.temporal_out.weight"].std() == pytest.approx(0.02, rel=0.3)
    again = train("tokens", tmp_path / "again", *line, f"weights={run}", "steps=0")
    torch.testing.assert_close(tensors(again), trained, atol=0, rtol=0)
    assert summary(run)["val/loss"] == pytest.approx(np.mean([summary(run)[f"val/AR_f{f}_loss"] for f in (1, 2, 3, 4)]))


def test_what_muon_leaves_to_adamw_has_its_own_rate(line, tmp_path):
    optim = [f"regime.transformer.optim.{each}" for each in ("lr=0.1", "adamw_lr_factor=0.25", "warmup=0")]
    stepped = tensors(train("tokens", tmp_path / "run", *line, *optim, "steps=1", "+trainer.limit_val_batches=0"))
    assert stepped["blocks.2.mix"].abs().max() == pytest.approx(0.025, rel=0.01)  # Adam's first step is its rate


def test_prepare_writes_the_rows_of_a_clip(micro, line, tmp_path):
    clip = BallClip("test", 1, 1)
    (tmp_path / "clips").mkdir()
    write_video(tmp_path / "clips" / "ball", frames := to_frames(clip.render(51)), 16)
    (tmp_path / "clips" / "ball.txt").write_text(clip.caption)
    footage = ["data=folder", f"data.path={tmp_path}/clips"]
    command("prepare", *overrides("tokens", *line, *footage), f"output_dir={tmp_path}/rows")

    facts = json.loads((tmp_path / "rows" / "rows.json").read_text())
    rows = torch.from_numpy(np.fromfile(tmp_path / "rows" / "rows.bin", "<i4")).view(facts["rows"], -1)
    codes = FrameTokenizer(str(tokenizer_beside(micro))).encode(frames.permute(3, 0, 1, 2)[None] / 127.5 - 1)[0, 0]
    starts = [*range(18), 34]  # the third chunk is held out
    assert torch.equal(rows[:, 15:], torch.stack([codes[start : start + 17 : 4].flatten() for start in starts]))
    assert len(rows.unique(dim=0)) > 3
    words = lv.load(image_model_beside(micro)).words
    assert rows[0, :15].tolist() == [
        *words.encode("1.0s"),
        facts["sep"],
        *words.encode(clip.caption),
        *[facts["pad"]] * 4,
    ]

    stored = ["data=rows", f"data.path={tmp_path}/rows/rows.bin"]
    settings = [each for each in overrides("tokens", *line, *stored, "steps=0") if "clips=" not in each]
    command("run", *(each for each in settings if "chunks=" not in each), f"output_dir={tmp_path}/stored")
    direct = train("tokens", tmp_path / "direct", *line, *footage, "steps=0")
    assert summary(tmp_path / "stored") == summary(direct)


@pytest.mark.slow
def test_a_run_on_rows_with_dropout_resumes_exactly(line, tmp_path, refusal):
    command("prepare", *overrides("tokens", *line), f"output_dir={tmp_path}")
    settings = ["+experiment=tokens_interpolation", line[0], *FIVE_FRAMES, "regime.transformer.recompute=true"]
    settings += ["data=rows", f"data.path={tmp_path}/rows.bin", "trainer.accelerator=cpu"]
    for name, steps, dropout in (("whole", 2, 0.3), ("parts", 1, 0.3), ("plain", 2, 0)):
        command("run", *settings, f"steps={steps}", f"regime.dropout={dropout}", f"output_dir={tmp_path / name}")
    command("run", f"resume={tmp_path}/parts", "steps=2")
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    assert summary(tmp_path / "whole")["val/loss"] != summary(tmp_path / "plain")["val/loss"]
    assert "regime.durations has [0.5, 0.25]" in (tmp_path / "whole" / "run.log").read_text()
    with (tmp_path / "rows.bin").open("ab") as file:
        file.write(b"1234")
    assert f"data.path: {tmp_path}/rows.bin has" in refusal("run", *settings, "dry_run=true")


def test_generation(run, tmp_path):
    regime = lv.load(run)
    clip = regime.generate("a ball")
    assert clip.times.tolist() == [n / 16 for n in range(17)]
    keys = regime.generate("a ball", rounds=0)
    torch.testing.assert_close(keys.frames, clip.frames[::4], atol=1, rtol=0)
    assert keys.times[-1] == 1
    assert torch.equal(regime.generate("a ball", frames=20).frames[:17], clip.frames)
    for change in ({"seed": 1}, {"top_k": 1}, {"temperature": 0.01}, {"clusters": 3, "top_k": 2}, {"guidance": 500}):
        assert not torch.equal(regime.generate("a ball", rounds=0, **change).frames, keys.frames)

    write_video(tmp_path / "first", given := to_frames(BallClip("test", 0, 1).render(4)), 16)
    continued = regime.generate("a ball", input=tmp_path / "first" / "000002.png", frames=3).frames
    assert len(continued) == 3
    assert torch.equal(continued[0], given[2])
    assert torch.equal(regime.generate(input=tmp_path / "first").frames[::2], given)
    write_video(tmp_path / "slow.mp4", given, 4)
    command("generate", f"run={run}", f"input={tmp_path}/slow.mp4", f"output={tmp_path}/quick.mp4")
    assert read_video(tmp_path / "quick.mp4").times.tolist() == pytest.approx([n / 16 for n in range(13)])


def test_what_each_stage_of_generation_is_told(run, monkeypatch):
    regime, told, frames = lv.load(run), [], Decoder.frames

    def listening(self, texts, given, choose, **settings):
        told.append((texts[0], len(texts), settings["text_boost"]))
        return frames(self, texts, given, choose, **settings)

    monkeypatch.setattr(Decoder, "frames", listening)
    regime.sampler, regime.sets = TokenSampler(suffix=" fast", text_boost=0.7), 2
    assert len(regime.generate("a ball").frames) == 33
    words, prompt = regime.words, regime.words.encode("a ball")
    one_set = [
        (words.duration(1.0) + words.encode("a ball fast"), 1, 0.7),
        (words.duration(0.5) + prompt, 2, 0),
        (words.duration(0.25) + prompt, 4, 0),
    ]
    assert told == [(prompt, 1, 0), *one_set, *one_set]


def test_a_dropped_caption_keeps_its_duration(run):
    regime = lv.load(run)
    regime.caption_dropout, words = 0.25, regime.words
    text, generic = (words.duration(1.0) + words.encode(each) for each in ("a ball", "video"))
    varied = regime.apply_text_dropout([text] * 400, Draws((0,), range(400), regime.device))
    assert varied.count(generic) == 400 - varied.count(text) == pytest.approx(100, abs=30)


@pytest.mark.slow
def test_an_export_is_the_next_run_s_weights(run, line, tmp_path, refusal):
    folder = lv.load(run).export(tmp_path / "export")
    own = [*FULL, f"weights={folder}", f"regime.interpolator.weights={folder}/interpolator", "steps=0"]
    other = "codec.weights=starter:tokens_tokenizer"
    assert f"set it to {folder}" in refusal("run", *overrides("tokens", *own, other), "dry_run=true")
    again = train("tokens", tmp_path / "again", *own)
    assert summary(again)["val/loss_before"] == summary(run)["val/loss"]


def test_a_plain_trainer(micro):
    regime = TokenRegime.from_pretrained(image_model_beside(micro), dropout=0.5)
    trainer = lightning.Trainer(accelerator="cpu", max_steps=2, logger=False, enable_checkpointing=False)
    trainer.fit(regime, DemoWorld(clips=2, chunks=1, validation_clips=1, batch_size=2))
    assert trainer.callback_metrics["train/AR_f4_loss"] > 0
    assert torch.equal(regime.generate("a ball").frames, regime.generate("a ball").frames)


@pytest.mark.parametrize(
    ("experiment", "settings", "cause"),
    [
        ("tokens", ["weights=null"], "never trained"),
        ("tokens", ["codec.weights=starter:autoencoder"], "holds no VQModel"),
        ("tokens", ["regime.interpolator.weights=starter:tokens_image"], "not of stage 2"),
        ("tokens", ["regime.frames=3", "regime.durations=[2.0]"], "needs 1"),
        ("tokens", ["text.unit=sec"], "another text"),
        ("tokens", [*FOLDER, "data.size=128"], "data.size=[64, 64]"),
        ("tokens", ["data=physics"], "cannot train on SimulatedPhysics"),
        ("tokens_interpolation", ["regime.window=3"], "must divide"),
        ("tokens_interpolation", [*FOLDER, "data.fps=12"], "give longer durations"),
        ("tokens_image", ["weights=starter:tokens"], "would be lost"),
        ("autoencoder", ["regime.roll=true"], "regime.roll has no effect"),
        ("tokens", ["regime.transformer.optim.kind=adamw"], "adamw_lr_factor=1"),
        ("tokens_tokenizer", ["regime.kl_weight=1"], "no effect"),
        ("history", ["codec.weights=starter:tokens_tokenizer"], "a Wan VAE is needed"),
    ],
)
def test_settings_that_do_not_fit_are_refused(experiment, settings, cause, refusal):
    assert cause in refusal("run", f"+experiment={experiment}", *settings, "dry_run=true")


def test_rows_are_cut_at_the_rate_of_all_clips_and_not_of_those_glanced_at(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("lightning_video.datasets.folder.GLANCED", 1)
    for number, rate in enumerate((24, 32, 32)):
        captioned(tmp_path / "clips" / f"{number}.mp4", 20, rate=rate)
    line = ["+experiment=tokens_interpolation", "data=folder", f"data.path={tmp_path}/clips"]
    command("prepare", *line, f"output_dir={tmp_path}/rows")
    assert "at 32 fps" in caplog.text
    assert "in chunks of 9 frames" in caplog.text
    assert "not midway" not in caplog.text
    assert "In 1 clips, such as 0.mp4" in caplog.text.replace(f"{tmp_path}/clips/", "")


def test_a_run_passes_on_the_size_and_rate_of_its_footage(tmp_path):
    captioned(tmp_path / "clips" / "a.mp4", 20, rate=32)
    line = ["data=folder", f"data.path={tmp_path}/clips", "steps=0", "+trainer.limit_val_batches=0"]
    command("run", "+experiment=tokens_image", *line, "data.size=32", "data.fps=16", f"output_dir={tmp_path}/a")
    command("run", "+experiment=tokens_interpolation", *line, f"weights={tmp_path}/a", f"output_dir={tmp_path}/b")
    assert RunDir(tmp_path / "b").read_config()["data"].items() >= {"size": 32, "fps": 16}.items()


def test_a_temporal_channel_of_another_stage_is_named_and_validation_can_do_without_samples(tmp_path, caplog):
    run = train("tokens", tmp_path, "weights=starter:tokens_interpolation", "regime.samples=false", "steps=1")
    assert "trained with stage=2, and this run has 1" in caplog.text
    assert "val/loss" in summary(run)
    assert not list(run.glob("samples/*.mp4"))


def test_a_temperature_that_would_do_nothing_is_refused():
    regime, clip = lv.load("starter:tokens"), PROFILES["tokens_interpolation"].request["input"]
    regime.request(prompt="a ball", temperature=2)
    regime.request(input=clip, temperature=2, top_k=2)
    with pytest.raises(UserError, match="temperature has no effect"):
        regime.request(input=clip, temperature=2)


def test_a_prompt_that_is_cut_says_so(caplog):
    regime = lv.load("starter:tokens_image")
    regime.generate("a red ball")
    assert "is cut" not in caplog.text
    regime.generate("cinematic slow motion footage of a red ball")
    assert "is cut to the model's 32: 'cinematic" in caplog.text


def test_an_export_passes_on_how_its_texts_are_written(tmp_path):
    run = train("tokens_image", tmp_path / "run", "text.unit=sec", "steps=0", "+trainer.limit_val_batches=0")
    regime = regimes.TokenInterpolationRegime.from_pretrained(lv.load(run).export())
    assert regime.words.text.unit == "sec"


@pytest.mark.parametrize(("fps", "warns"), [(16, False), (24, True)])
def test_rows_whose_odd_frames_are_not_midway_are_named(fps, warns, caplog):
    clips = data.Clips([(torch.zeros(30, 64, 64, 3, dtype=torch.uint8), "dark")], fps=fps)
    regime = regimes.TokenInterpolationRegime.from_pretrained("starter:tokens_interpolation")
    regime.check(clips)
    regime.needs(clips)
    assert ("not midway" in caplog.text) == warns
