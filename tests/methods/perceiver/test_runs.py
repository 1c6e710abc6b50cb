"""The understanding regime as users meet it: its tasks, the judge, the reward and the captioner."""

import json
import shutil
from unittest import mock

import lightning
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import lightning_video as lv
from lightning_video import data, regimes
from lightning_video import options as o
from lightning_video.backbones.stored import open_weights
from lightning_video.core.demo import CAPTIONS
from lightning_video.core.errors import UserError
from lightning_video.datasets.demo_world import BallClip
from lightning_video.media.video_out import to_frames, write_video
from tests.distributed.launching import logged
from tests.methods.perceiver.test_data import file_tasks
from tests.profiles.perceiver import SMALL, only
from tests.tiny import SCORED_AT_THE_END, command, overrides, state, summary, train

SIZES = {"layers": 1, "width": 8, "heads": 2, "size": 16, "patch": 8, "frames": 2, "text_positions": 32}
OPPOSITE = {"left": "right", "right": "left", "up": "down", "down": "up"}
BALLS = [BallClip("test", n, 1) for n in range(24)]
FOLDER = ("+experiment=perceiver", "data=folder", *SMALL, "steps=1", "data.batch_size=2")


@pytest.fixture(scope="module")
def starter():
    return lv.load("starter:perceiver")


def videos(frames=9):
    return torch.stack([clip.render(frames) for clip in BALLS])


def weights(run):
    return {name: read().float() for name, read in open_weights(str(run), "perceiver").tensors.items()}


@pytest.fixture
def folder(tmp_path):
    """Three clips, of which only the first has a caption."""
    for clip in BALLS[:3]:
        write_video(tmp_path / "clips" / f"{clip.number}.mp4", to_frames(clip.render(9)), 16)
    (tmp_path / "clips" / "0.txt").write_text("my own words")
    return tmp_path / "clips"


@pytest.mark.parametrize("frames", [9, 73])
def test_the_starter_prefers_the_true_caption_at_any_size_and_length(starter, frames):
    clips = torch.nn.functional.interpolate(videos(frames)[:12], (frames, 48, 48))
    cosines = torch.stack([starter.similarity(clips, [caption] * 12) for caption in CAPTIONS], 1)
    assert (cosines.argmax(1) == torch.arange(12)).sum() >= 11
    assert starter.similarity(torch.zeros(2, 3, 1, 7, 90), ["", "海辺 " * 99]).shape == (2,)


def test_reversing_a_clip_flips_the_answer(starter):
    ways = list(OPPOSITE)
    truth = [clip.caption.split()[-1] for clip in BALLS]
    for clips, expected in ((videos(), truth), (videos().flip(2), [OPPOSITE[way] for way in truth])):
        named = starter.classify(clips, [f"ball {way}" for way in ways]).argmax(1)
        answered = starter.classify(clips, ways, question="which way does it move").argmax(1)
        for found in ([ways[n] for n in named], [ways[n] for n in answered], starter.caption(clips)):
            assert sum(text.endswith(way) for text, way in zip(found, expected, strict=True)) >= 22


def test_bad_videos_are_refused(starter):
    with pytest.raises(UserError, match="give floats"):
        starter.similarity(torch.zeros(1, 9, 8, 8, 3, dtype=torch.uint8), ["a"])
    with pytest.raises(UserError, match="list of 24 captions"):
        starter.similarity(videos(), ["a"])


def test_the_reward_is_the_standardised_cosine(starter):
    frames, true = to_frames(videos()).movedim(-1, 2), [clip.caption for clip in BALLS]
    scores, reward = starter.scores.values, o.PerceiverReward()
    cosines = starter.similarity(frames.transpose(1, 2) / 127.5 - 1, true)
    standard = (cosines - scores["val/retrieval_cosine_typical"]) / scores["val/retrieval_cosine_spread"]
    torch.testing.assert_close(reward(frames, true)["text_alignment"], standard)
    weight = o.Reward(model=reward, scores={"text_alignment": 1.0})
    assert weight(frames, true).mean() == pytest.approx(1, abs=0.25)
    assert weight(frames, true[1:] + true[:1]).mean() < 0.5
    assert weight(frames[:, :1].expand_as(frames), true).mean() < 0.5


def test_the_reward_changes_the_generator_s_gradient(tmp_path, refusal):
    line = ("steps=1", "data.batch_size=1", "regime.gan=null", SCORED_AT_THE_END)
    plain = logged(train("dmd", tmp_path / "plain", *line))[0]
    rewarded = logged(train("dmd", tmp_path / "rewarded", *line, "regime/reward=text_alignment"))[0]
    assert (weight := rewarded["train/reward_weight"]) != pytest.approx(1, abs=0.01)
    assert rewarded["train/student_grad_norm"] == pytest.approx(weight * plain["train/student_grad_norm"], rel=1e-3)
    assert not any("perceiver" in name or "token_table" in name for name in state(tmp_path / "rewarded"))
    wrong = ("regime/reward=text_alignment", "regime.reward.model.weights=starter:ldr", "dry_run=true")
    assert "a perceiver is needed" in refusal("run", *overrides("dmd", *wrong))


def test_the_captioner_fills_gaps_and_overwrites_nothing(folder, refusal):
    line = ("caption", "run=starter:perceiver", f"path={folder}")
    (folder / "2.txt").write_text("")
    (folder / "broken.mp4").write_bytes(b"no video")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    command(*line, "dry_run=true")
    assert set(folder.iterdir()) == set(before)
    command(*line)
    assert set(folder.iterdir()) - set(before) == {made := folder / "1.mp4.json"}
    assert all(path.read_bytes() == content for path, content in before.items())
    assert json.loads(made.read_text())["labels"] == "model-labelled"
    assert [sample.caption for sample in data.scan(folder).samples] == ["my own words", BALLS[1].caption]

    command(*line, f"output={(manifest := folder.parent / 'all.jsonl')}")
    assert [sample.caption for sample in data.scan(manifest).samples] == [
        "my own words",
        BALLS[1].caption,
        BALLS[2].caption,
    ]
    assert [json.loads(row).get("labels") for row in manifest.read_text().splitlines()] == [
        None,
        *["model-labelled"] * 2,
    ]
    assert "does not exist yet" in refusal(*line, f"output={manifest}")
    (folder / "1.txt").write_text("corrected")
    assert data.scan(folder).samples[1].caption == "corrected"
    assert "writes no captions" in refusal("caption", "run=starter:ldr", f"path={folder}")


def test_the_captioner_leaves_a_manifest_alone(folder):
    (manifest := folder / "metadata.csv").write_text(text := 'path,caption,cut\n0.mp4,kept,\n1.mp4,,"0,8"\n')
    command("caption", "run=starter:perceiver", f"path={folder}")
    assert not list(folder.glob("*.json"))
    command("caption", "run=starter:perceiver", f"path={folder}", f"output={folder.parent / 'new.jsonl'}")
    found = [(sample.caption, sample.cut) for sample in data.scan(folder.parent / "new.jsonl").samples]
    assert found == [("kept", None), (BALLS[1].caption, (0, 8)), (BALLS[2].caption, None)]
    assert manifest.read_text() == text


def test_retrieval_and_captions_from_a_folder(folder, tmp_path):
    for clip in BALLS[:3]:
        (folder / f"{clip.number}.txt").write_text(clip.caption)
    line = ("+experiment=perceiver", "data=folder", f"data.path={folder}", "weights=starter:perceiver", "steps=2")
    command("run", *line, "data.batch_size=2", "data.size=48", "data.fps=2", f"output_dir={tmp_path / 'run'}")
    assert {"val/caption_bleu4", "val/retrieval_to_text_r1"} <= set(summary(tmp_path / "run"))
    config = lv.load(tmp_path / "run").reader.config
    assert (config["size"], config["window"]) == (48, 24)  # three frames, each 8 from the last


def test_a_folder_with_too_few_references_gives_no_recall_and_no_reward(folder, tmp_path, caplog):
    command("caption", "run=starter:perceiver", f"path={folder}")
    command("run", *FOLDER, f"data.path={folder}", "regime.encoder.window=5", f"output_dir={(run := tmp_path / 'run')}")
    assert "gets no recall" in caplog.text
    assert not [name for name in summary(run) if "val/retrieval" in name]
    assert lv.load(run).reader.config["window"] == 5
    with pytest.raises(UserError, match="set typical and spread"):
        o.PerceiverReward(weights=run).check()
    (folder / "0.mp4").unlink()
    command("run", *FOLDER, f"data.path={folder}", f"output_dir={tmp_path / 'none'}")
    assert "val/caption_exact" not in summary(tmp_path / "none")
    assert "Every caption is model-labelled" in caplog.text


def test_a_spread_of_0_is_refused():
    record = {"scores": {"values": {"val/a_cosine_typical": 0.3, "val/a_cosine_spread": 0.0}}}
    with mock.patch("lightning_video.methods.perceiver.reader.record_of", return_value=record):
        with pytest.raises(UserError, match="set spread"):
            o.PerceiverReward().check()
        o.PerceiverReward(spread=0.2).check()


def test_a_run_and_its_export_judge_in_evaluate(starter, folder, tmp_path, caplog):
    (folder / "0.txt").write_text(BALLS[0].caption)
    (folder / "1.json").write_text(json.dumps({"caption": BALLS[1].caption, "labels": "model-labelled"}))
    clips = torch.stack([data.read_video(folder / f"{n}.mp4").frames for n in range(2)]).movedim(-1, 1) / 127.5 - 1
    expected = starter.similarity(clips, [clip.caption for clip in BALLS[:2]]).mean().item()
    for name, judge in {"run": "starter:perceiver", "exported": starter.export(tmp_path / "export")}.items():
        command("evaluate", f"videos={folder}", f"judge={judge}", f"output_dir={tmp_path / name}")
        scores = json.loads((tmp_path / name / "scores.json").read_text())["scores"]
        assert scores["text_similarity"] == pytest.approx(expected, abs=1e-3)
    assert "1 captions are model-labelled" in caplog.text


def test_the_starter_sees_a_still_as_a_clip_that_stays_still(starter):
    stills = videos(1)[:6]
    assert starter.caption(stills) == [f"a {clip.caption.split()[1]} ball stays still" for clip in BALLS[:6]]
    captions = ["a red ball stays still"] * 6
    held = stills.repeat(1, 1, 3, 1, 1)
    torch.testing.assert_close(starter.similarity(stills, captions), starter.similarity(held, captions))


def test_a_run_that_trained_on_pictures_sees_a_still_as_one(tmp_path):
    regime = regimes.PerceiverRegime(encoder=o.Role(model=o.Perceiver(**SIZES), optim=o.Optim()))
    tasks = {"tell": file_tasks()["tell"]}
    run = lv.fit(regime, data.TaskMix(tasks=tasks, batch_size=2), steps=1, output_dir=tmp_path / "run")
    still = torch.zeros(1, 3, 1, 16, 16)
    for model in (regime, lv.load(run)):
        route, pixels = model.reader.routed("caption", still)
        assert (route, pixels[0, 0, 0, 0, 0].item()) == ("image_caption", pytest.approx((0.5 - 0.485) / 0.229))
        assert model.reader.routed("retrieval", still)[0] == "video_retrieval"


def test_prompt_tuning_changes_only_prompts_and_norms(tmp_path):
    more = [f"+regime.encoder.prompts.{key}" for key in ("input=2", "label=1", "spe_bias=true")]
    run = train("perceiver_prompts", tmp_path / "run", "steps=3", *more)
    old, new = weights("starter:perceiver"), weights(run)
    assert all("prompt" in name and new[name].any() for name in new.keys() - old.keys())
    assert {name for name in old if not torch.equal(old[name], new[name])} == {name for name in old if "ln" in name}
    tuned = lv.load(run)
    found = tuned.classify(videos(), ["small", "large"])
    assert found.shape == (24, 2)
    torch.testing.assert_close(tuned.classify(videos(), ["Large", "small"]), found.flip(1), atol=0, rtol=0)
    for names in (["small", "big"], ["small", "small"]):
        with pytest.raises(UserError, match="each tuned class once"):
            tuned.classify(videos(), names)


def test_every_kind_of_file_task_under_a_plain_trainer():
    experts = o.Experts(count=2, routing="token")
    model = o.Perceiver(**SIZES, experts=experts, learn_temperature=False, shared_norm=False, qkv_bias=False)
    encoder = o.Role(model=model, optim=o.Optim(lr=1e-2), ema=o.Ema(decay=0.9))
    regime = regimes.PerceiverRegime(encoder=encoder, balance_weight=0.01, importance_weight=0.01, dropout=0.1)
    trainer = lightning.Trainer(
        max_steps=7,
        val_check_interval=7,
        check_val_every_n_epoch=None,
        logger=False,
        enable_checkpointing=False,
        accelerator="cpu",
    )
    trainer.fit(regime, data.TaskMix(tasks=file_tasks(), mix="turn", batch_size=2))
    assert {f"train/{name}_loss" for name in file_tasks()} | {"train/balance", "train/expert1_usage"} <= set(
        regime.stepper.latest
    )
    assert regime.stepper.latest["train/temperature_caption"] == pytest.approx(0.07)
    names = [
        "pictures_top1",
        "videos_top1",
        "find_from_text_rmean",
        "tell_top1",
        "ask_score",
        "pairs_f1",
        "pairs_matthews",
    ]
    assert {f"val/{name}{end}" for name in names for end in ("", "_ema")} <= set(regime.scores.values)


def test_a_transformers_tokenizer_travels_with_the_export(tmp_path):
    pieces = ["a", "red", "ba", "##ll", "[UNK]", "[SEP]"]
    tokenizer = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, sep_token="[SEP]").save_pretrained(tmp_path / "words")
    model = o.Perceiver(**SIZES, tokenizer=tmp_path / "words", vocabulary=7)
    regime = regimes.PerceiverRegime(encoder=o.Role(model=model, optim=o.Optim()))
    tasks = {"fill": file_tasks()["fill"]}
    lv.fit(regime, data.TaskMix(tasks=tasks, batch_size=2), steps=1, output_dir=tmp_path / "run")
    regime.export(tmp_path / "export")
    shutil.rmtree(tmp_path / "words")
    words = regimes.PerceiverRegime.from_pretrained(tmp_path / "export").reader.vocabulary
    assert words.words("A RED ball") == [[0], [1], [2, 3]]
    assert words.decode([*words.encode("a ball"), 1]) == "a ball"


def test_a_task_s_loss_is_logged_undiluted_and_scaled_by_its_weight(tmp_path):
    line = ("steps=1", "data.mix=turn", "regime.accumulate=2", *only("vqa", "caption"))
    one, heavy = (logged(train("perceiver", tmp_path / w, *line, f"+data.tasks.vqa.loss_weight={w}"))[0] for w in "13")
    assert one["train/loss"] == pytest.approx((one["train/vqa_loss"] + one["train/caption_loss"]) / 2)
    assert heavy["train/vqa_loss"] == pytest.approx(3 * one["train/vqa_loss"])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("regime.gather=true", "set data.mix=sync"),
        ("data.tasks.vqa.video.count=4", "set regime.encoder.frames=4"),
        ("+data.tasks.vqa.mixup={}", "data.tasks.vqa: mixup has no effect"),
        ("+data.tasks.vqa.weight=2", "data.tasks.vqa.weight is not a setting"),
        ("regime.balance_weight=0.01", "token or context routing"),
        ("regime.encoder.prompts={deep:2}", "give weights"),
        ("model.experts={count:2,top_k:3}", "top_k=3"),
    ],
)
def test_bad_settings_are_refused(setting, message, refusal):
    assert message in refusal("run", *overrides("perceiver", setting, "dry_run=true"))
