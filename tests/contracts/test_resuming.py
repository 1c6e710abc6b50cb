"""What may change on a resume, and what is refused."""

import csv
import shutil

import pytest
import torch
import yaml

import lightning_video as lv
from lightning_video import config, data, regimes
from lightning_video import options as o
from lightning_video.core.run_dir import RunDir
from lightning_video.training.changes import check_rates
from tests.tiny import FOOTAGE, assert_same_weights, command, overrides, summary, train

OPTIM = "regime.transformer.optim"
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "limit_val_batches": 0, "log_every_n_steps": 1}


def settings(micro):
    return [f"weights={micro}", f"{OPTIM}.warmup=0", f"{OPTIM}.decay=null", "+trainer.limit_val_batches=0"]


@pytest.fixture(scope="module")
def original(micro, tmp_path_factory):
    return train("history", tmp_path_factory.mktemp("resumed"), *settings(micro), "steps=1")


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def rates(run):
    rows = csv.DictReader(RunDir(run).metrics_file.read_text().splitlines())
    return [float(row["train/transformer_lr"]) for row in rows]


def world():
    return data.DemoWorld(clips=5, chunks=3, validation_clips=2, batch_size=2)


def test_the_rate_and_its_schedule_change_and_stay_changed(run, micro):
    command("run", f"resume={run}", "steps=2", f"{OPTIM}.lr=1e-5")
    command("run", f"resume={run}", "steps=3", f"{OPTIM}.decay.end=4", f"{OPTIM}.decay.floor=0")
    command("run", *overrides("history", *settings(micro), "steps=4", f"{OPTIM}.lr=2e-5"), f"resume={run}")
    assert rates(run) == pytest.approx([5e-4, 1e-5, 5e-6, 2e-5])
    assert f"{OPTIM}.lr was 0.0005 and is now 1e-05" in (run / "run.log").read_text()


def test_a_rate_of_zero_is_refused_with_the_fix(micro, tmp_path, refusal):
    optim = o.Optim(lr=1e-3, schedule=o.Schedule(kind="linear", steps=2))
    run = lv.fit(
        regimes.HistoryRegime.from_pretrained(micro, optim=optim), world(), steps=2, output_dir=tmp_path, **QUIET
    )
    assert f"Add {OPTIM}.schedule.steps=4" in refusal("run", f"resume={run}", "steps=4")
    command("run", f"resume={run}", "steps=4", f"{OPTIM}.schedule.steps=4")
    assert rates(run) == pytest.approx([1e-3, 5e-4, 5e-4, 2.5e-4])


def test_a_floor_under_the_layers_rates_moves_with_the_rate(tmp_path):
    def check(**new):
        optim = o.LayerwiseOptim(layer_decay=0.5, **new)
        regime = regimes.PerceiverRegime.from_pretrained("starter:perceiver", optim=optim)
        check_rates(
            RunDir(tmp_path), {"regime": {regime.main_role: {"optim": {"lr": 1e-3, "min_lr": 1e-4}}}}, regime, 1, 2
        )

    check(lr=1e-4, min_lr=1e-5)
    with pytest.raises(lv.UserError, match="min_lr=2e-05"):
        check(lr=2e-4, min_lr=1e-4)


def test_the_data_may_move(micro, tmp_path):
    clips = shutil.copytree(FOOTAGE / "manifests" / "helios", tmp_path / "clips")
    line = [*settings(micro), "data=folder", f"data.path={clips}"]
    parts = train("history", tmp_path / "run", *line, "steps=0")
    for steps, others in ((1, ["data=folder"]), (2, overrides("history", *line))):
        clips = clips.rename(tmp_path / f"moved, {steps}")
        command("run", *others, f"resume={parts}", f"steps={steps}", f"data.path={clips}")
    assert summary(parts)["step"] == 2
    assert RunDir(parts).read_config()["data"]["path"] == str(clips)
    assert f"data.path was {tmp_path / 'clips'} and is now" in (parts / "run.log").read_text()
    assert str(tmp_path) not in RunDir(parts).report_file.read_text()


@pytest.mark.parametrize(
    "line",
    [
        "regime.bare=0.5",
        f"{OPTIM}.kind=muon",
        "lora.rank=2",
        "weights=starter:history",
        "data.clips=7",
        "data.batch_size=4",
        "data=folder",
        "+experiment=dmd",
    ],
)
def test_any_other_refusal_is_short_and_offers_a_new_run(line, original, refusal):
    message = refusal("run", f"resume={original}", "steps=2", line)
    assert message.endswith(f"or start a new run with weights={original}\n")
    assert len(message.replace(str(original.parent), "")) < 400


def test_settings_that_an_older_run_lacks_keep_their_defaults(run, micro):
    saved = yaml.safe_load(RunDir(run).config_file.read_text())
    del saved["tf32"], saved["trainer"], saved["regime"]["accumulate"], saved["data"]["varied"]
    del saved["regime"]["transformer"]["optim"]["eps"], saved["regime"]["sampler"]["steps"], saved["regime"]["bare"]
    RunDir(run).config_file.write_text(yaml.safe_dump(saved))
    for steps in (2, 3):
        command("run", *overrides("history", *settings(micro), f"steps={steps}"), f"resume={run}")
    assert summary(run)["step"] == 3
    regime = RunDir(run).read_config()["regime"]
    assert (regime["sampler"]["steps"], "bare" in regime) == (3, False)  # only the first was typed


def test_the_comparison_ignores_new_settings_at_any_depth_but_not_new_members():
    old = {"tasks": [{"_target_": "Task", "a": 1}], "sources": {"a": {"path": "x"}}}
    new = {"tasks": [{"_target_": "Task", "a": 1, "b": 2}], "sources": {"a": {"path": "x", "b": 2}, "b": {"path": "y"}}}
    assert list(config.differences(old, new, "data")) == ["data.sources.b was null and is now set"]


def test_steps_at_which_no_role_is_due_are_counted(micro, tmp_path):
    class Slow(regimes.HistoryRegime):
        def period(self, role):
            return 2

        def on_train_batch_start(self, batch, index):
            assert index < 5

    runs = [
        lv.fit(Slow.from_pretrained(micro), world(), steps=n, output_dir=tmp_path / f"{n}", **QUIET) for n in (4, 2)
    ]
    lv.fit(Slow.from_pretrained(micro), world(), steps=4, resume=runs[1])
    assert_same_weights(*runs)
    checkpoint = RunDir(runs[0]).checkpoint()
    assert checkpoint["global_step"] == 4
    assert checkpoint["optimizer_states"][0]["state"][0]["step"] == torch.tensor(2.0)
