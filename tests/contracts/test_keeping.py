"""We delete or overwrite only what we wrote, and use only what is whole."""

import errno
import json
import os
import resource
import shutil
import stat
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import lightning_video as lv
from lightning_video import data, regimes
from lightning_video import options as o
from lightning_video.backbones.stored import open_weights
from lightning_video.core.checkpoint_file import MAIN, RECORD, shard_name
from lightning_video.core.files import discard, publishing, write_text
from lightning_video.core.run_dir import RunDir
from tests.tiny import assert_same_weights, command, overrides, summary, train

UNSCORED = "+trainer.limit_val_batches=0"
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "limit_val_batches": 0}


@pytest.fixture
def base(micro, tmp_path):
    return shutil.copytree(micro, tmp_path / "base", ignore=shutil.ignore_patterns("export*", "eval", "*.keep"))


def go_on(run, steps, *others):
    command("run", f"resume={run}", f"steps={steps}", "keep_last=1", UNSCORED, *others)


def names(run):
    return sorted(path.name for path in (run / "checkpoints").glob("*.ckpt"))


def weights(source):
    return {name: read().clone() for name, read in open_weights(str(source), "transformer").tensors.items()}


def lora(source):
    return regimes.HistoryRegime.from_pretrained(source, lora=o.Lora(rank=2), optim=o.Optim(lr=0.1))


def world():
    return data.DemoWorld(clips=5, chunks=3, validation_clips=2, batch_size=2)


def as_first_released(run, *bases):
    """It named a base by its directory, and marked nothing."""
    text = RunDir(run).config_file.read_text()
    for base in map(RunDir, bases):
        text = text.replace(str(base.checkpoints()[-1]), str(base.path))
        base.checkpoints()[-1].with_suffix(".keep").unlink()
        environment = json.loads(base.environment_file.read_text())
        base.environment_file.write_text(json.dumps({k: v for k, v in environment.items() if k != "format"}))
    RunDir(run).config_file.write_text(text)


@contextmanager
def full_disk(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("suffix", ["", "@live", "@best"])
def test_a_lora_outlives_the_further_training_of_its_base(suffix, base, tmp_path):
    RunDir(base).best_file.write_text(json.dumps({"format": 1, "checkpoint": "step_00000001.ckpt"}))
    top = lv.fit(lora(f"{base}{suffix}"), world(), steps=1, output_dir=tmp_path / "top", **QUIET)
    before = weights(top)
    RunDir(base).best_file.unlink()
    go_on(base, 3, "checkpoint_every=1")
    assert names(base) == ["step_00000001.ckpt", "step_00000003.ckpt"]
    torch.testing.assert_close(weights(top), before, atol=0, rtol=0)
    if not suffix:
        whole = lv.fit(lora(RunDir(base).checkpoint_file(1)), world(), steps=2, output_dir=tmp_path / "whole", **QUIET)
        assert_same_weights(lv.fit(lora(base), world(), steps=2, output_dir=top), whole)


def test_a_lora_that_names_only_its_base_s_directory_finds_its_checkpoint(base, tmp_path):
    before = weights(top := lv.fit(lora(base), world(), steps=1, output_dir=tmp_path / "top", **QUIET))
    as_first_released(top, base)
    go_on(base, 2)
    torch.testing.assert_close(weights(top), before, atol=0, rtol=0)
    assert json.loads((lv.load(top).export(format="lora") / "export.json").read_text())["base"] == "base"


def test_a_base_that_is_sharded_is_kept(base, tmp_path):
    checkpoint = torch.load(file := RunDir(base).checkpoint_file(1), weights_only=True)
    file.unlink()
    file.mkdir()
    torch.save(checkpoint | {"shards": 1}, file / MAIN)
    torch.save([], file / shard_name(0))
    before = weights(top := lv.fit(lora(base), world(), steps=1, output_dir=tmp_path / "top", **QUIET))
    go_on(base, 2)
    torch.testing.assert_close(weights(top), before, atol=0, rtol=0)


def test_a_student_finds_its_teacher_and_its_codec_after_they_have_gone_on(tmp_path):
    size = ["num_layers=1", "num_attention_heads=1", "attention_head_dim=6", "ffn_dim=8", "rope_dim=[2,2,2]"]
    codec = train("autoencoder", tmp_path / "codec", "weights=starter:autoencoder", "steps=1", UNSCORED)
    start = ["weights=null", f"codec.weights={codec}", "steps=1", UNSCORED, *(f"model.{each}" for each in size)]
    teacher = train("history", tmp_path / "teacher", *start)
    line = [f"weights={teacher}", f"teacher={teacher}", "regime.gan=null", "regime.sampler.steps=[1,1,1]", UNSCORED]
    whole, parts = (train("dmd", tmp_path / f"{steps}", *line, f"steps={steps}") for steps in (2, 1))
    assert all(str(parts) in (each / "checkpoints" / "step_00000001.keep").read_text() for each in (teacher, codec))
    as_first_released(parts, teacher, codec)
    go_on(codec, 2)
    go_on(teacher, 2)
    frames = lv.load(parts).generate("a ball", frames=1).frames
    assert frames.shape == (1, 64, 64, 3)
    command("run", *overrides("dmd", *line), f"resume={parts}")
    assert_same_weights(parts, whole)
    assert RunDir(parts).read_config()["regime"]["teacher"]["weights"] == str(RunDir(teacher).checkpoint_file(1))


def test_copies_of_checkpoints_and_samples_are_the_user_s(base):
    copies = ["step_00000001_keep.ckpt", "step_2_good.ckpt", "step_7.ckpt"]
    for name in copies:
        shutil.copy(RunDir(base).checkpoint_file(1), base / "checkpoints" / name)
    shutil.copy(base / "samples" / "step_00000001.mp4", base / "samples" / "step_00000001 copy.mp4")
    go_on(base, 2)
    assert names(base) == sorted([*copies, "step_00000002.ckpt"])
    assert [RunDir.open(each).checkpoint()["global_step"] for each in (base, base / "checkpoints" / copies[1])] == [
        2,
        1,
    ]
    assert "finished at step 2" in RunDir(base).report_file.read_text()


@pytest.mark.parametrize("environment", ['{"name": "mine"}', "[1]", "", None])
def test_a_folder_that_only_looks_like_a_run_is_left_alone(environment, micro, tmp_path, refusal):
    own = {"config.yaml": "mine: 1", "samples/step_00000000.mp4": "mine", ".partial-notes": "mine"}
    own["environment.json"] = (micro / "environment.json").read_text() if environment is None else environment
    for name, text in own.items():
        write_text(tmp_path / name, text)
    assert "not an empty folder" in refusal("run", *overrides("history"), f"output_dir={tmp_path}")
    assert {str(p.relative_to(tmp_path)): p.read_text() for p in tmp_path.rglob("*") if p.is_file()} == own


def test_a_second_attempt_removes_only_what_the_first_wrote(base, micro):
    shutil.rmtree(base / "checkpoints")
    (base / "summary.json").unlink()
    for name in ("samples/mine.mp4", ".partial-notes"):
        (base / name).write_text("mine")
    train("history", base, f"weights={micro}", "steps=0", UNSCORED)
    assert [path.name for path in base.glob("samples/*.mp4")] == ["mine.mp4"]
    assert (base / ".partial-notes").exists()


def test_a_record_is_parsed_once_for_each_version_of_its_checkpoint(base):
    run = RunDir(base)
    run.record()["config"].clear()
    with mock.patch.object(torch, "load", side_effect=AssertionError):
        assert run.record()["config"]
    checkpoint = torch.load(run.checkpoint_file(1))
    checkpoint[RECORD]["part"] = "another"
    torch.save(checkpoint, run.checkpoint_file(1))
    assert run.record()["part"] == "another"


def test_a_damaged_checkpoint_is_refused_by_all_and_a_whole_one_is_read_once(base, tmp_path, refusal):
    file = RunDir(base).checkpoint_file(1)
    with mock.patch.object(zipfile.ZipFile, "testzip", autospec=True, return_value=None) as test:
        lv.load(base).export(tmp_path / "whole")
    assert [call.args[0].filename for call in test.call_args_list].count(str(file)) == 1
    with zipfile.ZipFile(file) as archive:
        largest = max((each for each in archive.infolist() if "/data/" in each.filename), key=lambda e: e.file_size)
    with file.open("r+b") as opened:
        opened.seek(largest.header_offset + 256)
        opened.write(b"\x01" * 512)
    for line in (
        ["export", f"run={base}"],
        ["generate", f"run={base}", "prompt=a", f"output={tmp_path}/a.mp4"],
        ["run", *overrides("history", f"weights={base}"), f"output_dir={tmp_path}/next"],
    ):
        assert f"{file} is damaged" in refusal(*line)


@pytest.mark.parametrize(
    ("line", "size"),
    [
        ("export output_dir=out", 20_000),
        ("generate prompt=a frames=2 output=out.mp4", 500),
        ("generate prompt=a frames=2 output=out.webm", 500),
        ("generate prompt=a frames=2 output=out", 500),
    ],
)
def test_a_failed_write_is_a_short_error_and_leaves_nothing(line, size, micro, tmp_path, refusal, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with full_disk(size):
        message = refusal(*line.split(), f"run={micro}")
    assert message.startswith(f"could not write {tmp_path / line.rpartition('=')[2]} (File too large); free")
    assert not list(tmp_path.iterdir())


def test_a_failed_sample_costs_no_checkpoint(base, refusal):
    with mock.patch("lightning_video.media.video_out.encode", side_effect=OSError(28, "No space left on device")):
        message = refusal("run", f"resume={base}", "steps=2")
    assert "comparison.mp4 (No space left on device). The run is saved" in message
    assert RunDir(base).checkpoint()["global_step"] == summary(base)["step"] == 2
    assert "Step 2 has no sample video" in (base / "run.log").read_text()


_WRITER = """
import pathlib, sys
from lightning_video.core.files import publishing
with publishing(pathlib.Path(sys.argv[1])) as draft:
    draft.mkdir()
    print(draft, flush=True)
    sys.stdin.read()
"""


def test_a_killed_writer_s_draft_is_removed_and_a_live_one_s_is_not(base):
    line = [sys.executable, "-c", _WRITER, base / "export"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        draft = base / writer.stdout.readline().strip()
        go_on(base, 2)
        assert draft.is_dir()
        writer.kill()
    (unlocked := base / ".partial-0123abcd").mkdir()
    write_text(base / "other", "")
    assert list(base.glob(".partial-*")) == [unlocked]
    os.utime(unlocked, (0, 0))
    write_text(base / "other", "")
    assert not list(base.glob(".partial-*"))


def test_a_folder_that_nfs_holds_open_is_discarded_and_removed_later(tmp_path):
    (folder := tmp_path / "step_00000001.ckpt").mkdir()
    (folder / MAIN).touch()
    with mock.patch.object(os, "rmdir", side_effect=OSError(errno.ENOTEMPTY, "Directory not empty")):
        discard(folder)
    assert not folder.exists()
    write_text(tmp_path / "other", "")
    assert list(tmp_path.iterdir()) == [tmp_path / "other"]


@pytest.mark.parametrize("mask", [0o002, 0o027])
def test_what_is_published_obeys_the_umask(mask, tmp_path):
    before = os.umask(mask)
    try:
        with publishing(tmp_path / "out") as draft:
            draft.mkdir(0o700)
            (draft / "weights").touch(0o600)
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out", tmp_path / "out" / "weights")]
    assert modes == [0o777 & ~mask, 0o666 & ~mask]
