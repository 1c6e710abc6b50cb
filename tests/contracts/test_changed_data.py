"""Runs whose clips or cache change under them."""

import errno
import json
import shutil

import pytest
import torch
from PIL import Image

from lightning_video.core.run_dir import RunDir
from lightning_video.datasets import cache
from lightning_video.engine.scores import Scores
from lightning_video.regimes import HistoryRegime
from tests.made_footage import captioned, pattern
from tests.tiny import assert_same_weights, command, overrides, summary, train


def clips_in(folder, names, first=0, **settings):
    for number, name in enumerate(names):
        captioned(folder / f"{name}.mp4", 28, 32, 32, first=first + number, **settings)
    return folder


def line(micro, clips, *more):
    small = "data.size=32", "regime.sampler.steps=1", "data.validation=0.3", "data.validation_batch_size=2"
    return f"weights={micro}", "data=folder", f"data.path={clips}", *small, *more


def test_a_resume_on_more_clips_keeps_the_rate_and_the_scores_of_the_start(micro, tmp_path):
    clips = clips_in(tmp_path / "clips", "ab")
    before = summary(run := train("history", tmp_path / "run", *line(micro, clips, "data.validation=0.1", "steps=1")))
    clips_in(clips, "cde", first=10, rate=8)
    command("run", f"resume={run}", "steps=2")
    record = RunDir(run).checkpoint()["lightning_video"]
    assert record["clip_format"] == [32, 32, 16]
    assert [len(each) for each in record["scores"]["clips"].values()] == [1, 1]
    assert summary(run)["val/loss_before"] == before["val/loss_before"]
    assert summary(run)["val/loss"] == pytest.approx(before["val/loss"], rel=0.05)
    assert "3 added (c.mp4, d.mp4, e.mp4)" in (run / "run.log").read_text()


def test_a_finished_run_names_the_clips_that_it_has_not_seen(micro, tmp_path, refusal):
    clips = clips_in(tmp_path / "clips", "ab")
    run = train("history", tmp_path / "run", *line(micro, clips, "steps=1"))
    before, clips = summary(run), clips.rename(tmp_path / "moved")
    command("run", f"resume={run}", f"data.path={clips}", "data.fps=16")
    assert (RunDir(run).read_config()["data"]["path"], summary(run)) == (str(clips), before)
    assert "Changed on this resume: data.path" in (run / "run.log").read_text()
    assert "data.fps was null and is now 8" in refusal("run", f"resume={run}", "data.fps=8")
    clips_in(clips, "c", first=10)
    assert "1 added (c.mp4). To train on that, resume with more than steps=1" in refusal("run", f"resume={run}")


def test_scores_of_the_start_are_dropped_with_a_held_out_clip_that_is_lost(micro, tmp_path):
    clips = clips_in(tmp_path / "clips", "ab")
    more = f"data.cache={tmp_path}/cache", "steps=1", "keep_best={metric:val/loss}", "keep_last=1"
    run = train("history", tmp_path / "run", *line(micro, clips, *more))
    (kept := RunDir(run)).best_file.write_text(json.dumps(kept.best() | {"value": 0}))
    clips_in(clips, "a", first=10)
    shutil.rmtree(tmp_path / "cache")
    command("run", f"resume={run}", "steps=2")
    assert {"val/loss", "val/loss_before"} & summary(run).keys() == {"val/loss"}
    assert "1 held-out samples are gone" in (run / "run.log").read_text()
    assert (kept.best_checkpoint(), kept.best()["value"]) == (kept.checkpoint_file(2), summary(run)["val/loss"])
    clips_in(clips, "b", first=20)
    shutil.rmtree(tmp_path / "cache")
    command("run", f"resume={run}", "steps=3")
    assert kept.checkpoints() == [kept.checkpoint_file(step) for step in (1, 2, 3)]
    assert not kept.best()
    assert "keep_best has no effect" in (run / "run.log").read_text()


@pytest.mark.parametrize(("captions", "kept"), [("a", ["before", ""]), ("b", [""]), ("ab", [""])])
def test_a_comparison_has_only_clips_of_the_same_samples(captions, kept):
    scores = Scores()
    for at_start, each in ((True, "a"), (False, captions)):
        scores.begin(at_start)
        scores.batch(torch.arange(len(each)), torch.ones(len(each), dtype=torch.bool))
        scores.show(torch.zeros(len(each), 3, 1, 8, 8), list(each))
        scores.end()
    assert list(scores.clips) == kept


@pytest.fixture(scope="module")
def undisturbed(micro, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    more = "steps=4", "validate_every=3", "regime.transformer.ema={decay:0.5}"
    settings = line(micro, clips_in(folder / "clips", "abcd"), *more)
    return settings, train("history", folder / "run", *settings)


def after_step(patch, step, act):
    def hook(regime, *arguments):
        if regime.global_step == step:
            act()

    patch.setattr(HistoryRegime, "on_train_batch_end", hook)


def damage(folder):
    for path in folder.rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("harm", "workers"), [(shutil.rmtree, 1), (damage, 0)])
def test_what_the_cache_loses_in_a_run_is_encoded_again(harm, workers, undisturbed, tmp_path, monkeypatch):
    settings, reference = undisturbed
    after_step(monkeypatch, 1, lambda: harm(tmp_path / "cache"))
    run = train("history", tmp_path / "run", *settings, f"data.cache={tmp_path}/cache", f"data.workers={workers}")
    assert_same_weights(run, reference)
    assert summary(run) == summary(reference)
    assert "are encoded again" in (run / "run.log").read_text()


def full_disk(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(("step", "saved"), [(1, 2), (3, 3)], ids=["in training", "in validation"])
def test_a_run_that_cannot_encode_again_is_saved(step, saved, undisturbed, tmp_path, monkeypatch, refusal):
    settings, reference = undisturbed
    with monkeypatch.context() as patch:
        after_step(patch, step, lambda: (shutil.rmtree(tmp_path / "cache"), patch.setattr(cache, "_stream", full_disk)))
        own = f"data.cache={tmp_path}/cache", f"output_dir={tmp_path}/run"
        message = refusal("run", *overrides("history", *settings, *own))
    assert "No space left" in message
    assert f"saved at step {saved}; then go on with resume=" in message
    command("run", f"resume={tmp_path}/run")
    assert_same_weights(tmp_path / "run", reference)
    assert summary(tmp_path / "run") == summary(reference)


@pytest.mark.parametrize("experiment", ["removal", "perceiver", "removal_image"])
def test_data_that_holds_out_whole_files_keeps_them(experiment, tmp_path, refusal):
    def add(names, **settings):
        for path in clips_in(tmp_path / "clips", names, first=ord(names[0]) - 97, **settings).glob("*.mp4"):
            if experiment == "removal_image":
                Image.fromarray(pattern(ord(path.stem) - 97)).save(path.with_suffix(".png"))

    add("abc")
    own = "data=folder", f"data.path={tmp_path}/clips", "data.validation=0.4", "steps=1"
    settings = [
        each for each in overrides(experiment, *own) if not each.startswith(("++data.tasks", "data.validation_scenes"))
    ]
    command("run", *settings, f"output_dir={(run := tmp_path / 'run')}")

    def kept():
        checkpoint = RunDir(run).checkpoint()
        (state,) = (checkpoint[name] for name in ("MaskedVideos", "TaskFolder", "ImageFolder") if name in checkpoint)
        return state["scored"], checkpoint["lightning_video"]["clip_format"]

    def keeps_start_without_record(name):
        """Of a checkpoint that does not name its held-out files."""
        checkpoint = torch.load(file := RunDir(shutil.copytree(run, tmp_path / name)).checkpoint_file(1))
        checkpoint.pop("ImageFolder", None)
        for state in (checkpoint[key] for key in ("MaskedVideos", "TaskFolder") if key in checkpoint):
            for key in state.keys() - {"clips", "examples", "batches", "ranks"}:
                del state[key]
        torch.save(checkpoint, file)
        command("run", f"resume={tmp_path / name}", "steps=2")
        return any(key.endswith("_before") for key in summary(tmp_path / name))

    before = kept()
    assert keeps_start_without_record("same")
    add("defg", rate=8)
    assert not keeps_start_without_record("grown")
    assert "4 added (d." in refusal("run", f"resume={run}")
    command("run", f"resume={run}", "steps=2")
    assert before[0]
    assert kept() == before


def test_a_resume_takes_added_annotations_and_keeps_the_earlier_copy(tmp_path):
    lines = [json.dumps({"image": f"{number}.png", "prompt": "background"}) + "\n" for number in range(3)]
    for number in range(3):
        Image.fromarray(pattern(number)).save(tmp_path / f"{number}.png")
    (rows := tmp_path / "rows.jsonl").write_text("".join(lines[:2]))
    own = overrides("removal_image", "data=folder", f"data.path={rows}", "data.validation=0", "steps=1")
    command("run", *(each for each in own if "validation_scenes" not in each), f"output_dir={tmp_path}/run")
    rows.write_text("".join(lines))
    command("run", f"resume={tmp_path}/run", "steps=2")
    copies = {file.name: file.read_text() for file in (tmp_path / "run" / "train_jsons").iterdir()}
    assert copies == {"rows.jsonl": "".join(lines), "rows_until_step_1.jsonl": "".join(lines[:2])}
    assert "1 added (2.png)" in (tmp_path / "run" / "run.log").read_text()
