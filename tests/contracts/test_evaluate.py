"""The `evaluate` command, and `lv.score`."""

import csv
import json
import shutil
from unittest import mock

import pytest
import torch

import lightning_video as lv
from lightning_video import config, data, regimes
from lightning_video.core.errors import UserError
from lightning_video.core.run_dir import RunDir
from lightning_video.datasets.demo_world import BallClip
from lightning_video.media.video_out import to_frames, write_video
from tests.backbones import tiny_clip, tiny_dino
from tests.tiny import FOOTAGE, PROFILES, UNSCORED, command, summary, train

BALL = to_frames(BallClip("evaluate", 0, 1).render(8))


def evaluate(folder, *arguments):
    """Returns scores.json, and the rows of videos.csv by name."""
    command("evaluate", *arguments)
    table = folder / "videos.csv"
    rows = csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines()) if table.exists() else []
    return json.loads((folder / "scores.json").read_text()), {row["scored"]: row for row in rows}


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return train("dmd", tmp_path_factory.mktemp("student"), "steps=1", "seed=3")


def test_a_folder_is_taken_as_it_is(tmp_path):
    shutil.copytree(FOOTAGE / "broken", clips := tmp_path / "my clips, new")
    write_video(clips / "slow.mp4", BALL, 8)
    write_video(clips / "large.webm", BALL.repeat_interleave(5, 1).repeat_interleave(5, 2), 16)
    write_video(clips / "frozen", BALL[:1].expand_as(BALL), 16)
    (clips / "slow.txt").write_text("=SUM(A1), 球", encoding="utf-8")
    record, rows = evaluate(tmp_path / "evaluations" / clips.name, f"videos={clips}", "chunk=4")

    assert (record["format"], rows["slow.mp4"]["caption"], rows["large.webm"]["height"]) == (1, "'=SUM(A1), 球", "320")
    assert float(rows["large.webm"]["motion"]) == pytest.approx(2 * float(rows["slow.mp4"]["motion"]), rel=0.1)
    assert float(rows["frozen"]["motion"]) < 1e-4
    assert float(rows["slow.mp4"]["seams"]) == pytest.approx(1, abs=0.2)
    assert record["scores"]["motion"] == pytest.approx(sum(float(row["motion"]) for row in rows.values()) / len(rows))
    assert len(rows) + len(record["skipped"]) == 8
    assert any("zero_bytes.mp4" in line for line in record["skipped"])


def test_references_backbone_and_judge(tmp_path, caplog):
    for index, name in enumerate("abc"):
        write_video(tmp_path / "real" / name, BALL.roll(9 * index, 1), 16)
        write_video(tmp_path / "made" / name, BALL.roll(9 * index, 1)[: 8 - (name == "c")] + 5, 16)
    (tmp_path / "made" / "a.txt").write_text("a red ball")
    models = f"backbone={tiny_dino(tmp_path / 'dino')}", f"judge={tiny_clip(tmp_path / 'clip')}"
    record, rows = evaluate(tmp_path / "out", "videos=made", "reference=real", "output_dir=out", *models)

    assert float(rows["a"]["psnr"]) == record["scores"]["psnr"] == pytest.approx(34.151, abs=1e-3)
    assert "c is not compared with the reference of its name: their lengths differ" in caplog.text
    assert [name for name, row in rows.items() if row["text_similarity"]] == ["a"]
    assert {"frechet_distance", "kernel_distance", "motion_reference", "text_similarity_drift"} <= set(record["scores"])
    same = evaluate(tmp_path / "out", "videos=real", "reference=real", "output_dir=out", models[0])[0]["scores"]
    assert same["frechet_distance"] < 1e-5 < record["scores"]["frechet_distance"]


@pytest.mark.parametrize(("experiment", "size"), [("removal_image", "scenes"), ("removal", "clips")])
def test_a_backbone_measures_how_far_a_removal_is_from_its_targets(experiment, size, tmp_path, refusal):
    """The weights are random, so the codec's copy of the target has to be nearest."""
    run = train(experiment, tmp_path / "run", f"data.validation_{size}=3", "steps=1", UNSCORED)
    backbone = f"backbone={tiny_dino(tmp_path / 'dino')}"
    scores = evaluate(run / "eval", f"run={run}", backbone)[0]["scores"]
    for name in ("val/frechet_distance", "val/perceptual_distance"):
        assert 0 < scores[f"{name}_ceiling"] < min(scores[name], scores[f"{name}_interpolated"])
        assert (f"{name}_nearest_frame" in scores) == (experiment == "removal")
    assert "backbone is for videos made from prompts" in refusal("evaluate", "run=starter:autoencoder", backbone)


def test_a_run_gives_its_last_scores_again_and_new_videos(student, refusal):
    judge = mock.patch.object(regimes.HistoryRegime, "similarity", lambda _, v, c: torch.tensor([0.25]), create=True)
    with judge:
        record, rows = evaluate(student / "eval", f"run={student}", "frames=10", "seed=5", "judge=starter:history")
    scores, last = (
        record["scores"],
        {k: v for k, v in summary(student).items() if k[:4] == "val/" and "before" not in k},
    )
    assert {name: scores[name] for name in last} == pytest.approx(last, abs=1e-5)
    assert (len(rows), scores["text_similarity"], record["references"]) == (4, 0.25, 2)
    assert {"diversity", "seams", "saturation_reference"} <= set(scores)

    row = rows["videos/0004.mp4"]
    command("generate", f"run={student}", f"prompt={row['caption']}", f"seed={row['seed']}", "frames=10")
    again, first = (
        data.read_video(path).frames.float() for path in ("generated.mp4", student / "eval" / row["scored"])
    )
    assert (again - first).abs().mean() < 1  # x264 does not encode the same frames alike each time
    assert "would replace" in refusal("evaluate", f"run={student}", f"reference={student}/eval/videos")
    again = evaluate(student / "again", f"videos={student}/eval/videos", f"output_dir={student}/again")[0]["scores"]
    assert again["motion"] == scores["motion"]


@pytest.mark.slow
def test_a_starter_is_evaluated_outside_the_package(tmp_path):
    (tmp_path / "prompts.txt").write_text("a red ball moves left\n")
    settings = "held_out=false", "prompts=prompts.txt", "seeds=1", "frames=3"
    assert len(evaluate(tmp_path / "evaluations" / "history", "run=starter:history", *settings)[1]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("experiment", [name for name, profile in PROFILES.items() if profile.roles])
def test_every_regime_is_evaluated(experiment, tmp_path):
    run = train(experiment, tmp_path / "run")
    scores = evaluate(run / "eval", f"run={run}")[0]["scores"]
    last = {name: value for name, value in summary(run).items() if name[:4] == "val/" and "before" not in name}
    assert {name: scores[name] for name in last} == pytest.approx(last, rel=1e-3, abs=1e-4)


def test_bad_requests_are_refused_and_leave_nothing(tmp_path, refusal):
    clips, broken = f"videos={FOOTAGE / 'captions'}", FOOTAGE / "broken" / "zero_bytes.mp4"
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "scores.json").write_text("{}")
    for expected, arguments in {
        "give one of": [],
        "does not exist": ["videos=absent"],
        "holds no video": ["videos=mine"],
        "none of them can be scored": [f"videos={broken}", "output_dir=out"],
        "seeds is for a run": [clips, "seeds=3"],
        "add reference=": [clips, "backbone=facebook/dinov2-small"],
        "does not compare text with video": [clips, "judge=starter:history"],
        "something other than an evaluation": [clips, "output_dir=mine"],
        "AutoencoderRegime makes none": ["run=starter:autoencoder", "frames=9"],
    }.items():
        assert expected in refusal("evaluate", *arguments)
    assert [path.name for path in tmp_path.rglob("*")] == ["mine", "scores.json"]


def test_score_leaves_a_regime_as_it_was(micro, tmp_path):
    world = data.DemoWorld(clips=5, chunks=3, validation_clips=2, batch_size=2)
    footage = data.VideoFolder(FOOTAGE / "captions", size=32)
    loaded = lv.load(micro)
    assert lv.score(loaded, footage)["val/loss"] != pytest.approx(summary(micro)["val/loss"])
    assert (loaded.clip_format.height, loaded.scores.values["val/loss"]) == (64, summary(micro)["val/loss"])

    new = config.build(RunDir(micro).read_config()["regime"], "regime", trust=False)
    before = lv.score(new, world)["val/loss"]
    run = lv.fit(new, world, steps=1, output_dir=tmp_path / "run", accelerator="cpu")
    assert [before, lv.score(new, world)["val/loss"]] == pytest.approx(
        [summary(run)[f"val/loss{s}"] for s in ("_before", "")]
    )
    assert new.global_step == 1
    with pytest.raises(UserError, match="holds nothing out"):
        lv.score(loaded, data.VideoFolder(FOOTAGE / "captions", size=32, validation=0))
