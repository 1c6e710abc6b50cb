"""Sweeps in one process, and the loggers."""

import csv
import os

import pytest
import yaml
from omegaconf import OmegaConf

from lightning_video.cli import sweep
from lightning_video.cli.command import CONF
from lightning_video.core.errors import UserError
from lightning_video.core.run_dir import RunDir
from lightning_video.core.sweep_dir import Job, SweepDir
from lightning_video.reports.sweep import write_sweep_report
from tests.tiny import SCORED_AT_THE_END, command, overrides, summary


def table(folder):
    return list(csv.DictReader((folder / "sweep.csv").read_text(encoding="utf-8-sig").splitlines()))


def small(micro, *extra):
    return overrides("history", f"weights={micro}", "steps=1", "regime.sampler.steps=1", *extra)


@pytest.fixture
def no_login(tmp_path_factory, monkeypatch):
    import wandb

    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    yield
    wandb.teardown()


def test_a_sweep_of_dmd_leaves_four_runs_and_the_table(micro, tmp_path, capsys, refusal):
    line = overrides("dmd", f"weights={micro}", f"teacher={micro}", "steps=1", "regime.gan.blocks=[0]")
    line += [SCORED_AT_THE_END, "seed=0,1", "regime.student.optim.lr=1e-3,1e-2", f"output_dir={tmp_path}"]
    command("run", "-m", *line)
    rows = table(tmp_path)
    assert [(row["seed"], row["regime.student.optim.lr"], row["status"]) for row in rows] == [
        (seed, rate, "done") for seed in "01" for rate in ("0.001", "0.01")
    ]
    scores = [summary(tmp_path / str(job))["val/chunk_error"] for job in range(4)]
    assert [float(row["val/chunk_error"]) for row in rows] == scores
    assert len(set(scores)) == 4
    printed = capsys.readouterr().out
    assert all(f"{score:.4g}" in printed.rpartition("status")[2] for score in scores)
    assert (tmp_path / "report.html").read_text().count("<video") == 4
    assert "not an empty folder" in refusal("run", "-m", *line)
    assert table(tmp_path) == rows


def test_no_shipped_config_turns_a_run_into_a_sweep():
    """`tests.tiny.command` relies on this, and does not ask Hydra."""
    assert not [path for path in CONF.rglob("*.yaml") if "MULTIRUN" in path.read_text(encoding="utf-8").upper()]


def test_a_failed_job_is_listed_and_the_others_run(micro, tmp_path, refusal):
    line = small(micro, "regime.bare=7,0.5", "text.prefix='=1+1 <b>','x '", f"output_dir={tmp_path}")
    assert "job 0 failed" in refusal("run", "-m", *line)
    rows = table(tmp_path)
    assert [row["status"] for row in rows] == ["failed", "failed", "done", "done"]
    assert "regime.bare=7" in rows[0]["error"]
    assert rows[0]["text.prefix"].startswith("'")
    assert "<b>" not in (tmp_path / "report.html").read_text()


def test_a_sweep_of_names_has_one_directory_and_its_dry_run_none(micro, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = small(micro, "name=a,b", "+trainer.limit_val_batches=0")
    command("run", "-m", *line, "dry_run=true")
    assert not list(tmp_path.iterdir())
    command("run", "-m", *line)
    (folder,) = tmp_path.glob("runs/*/*")
    assert [(row["name"], row["status"]) for row in table(folder)] == [("a", "done"), ("b", "done")]


def test_optuna_goes_by_the_objective_and_survives_a_failure(micro, tmp_path):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.n_jobs=1", "objective=val/loss"]
    search += ["hydra.sweeper.max_failure_rate=1.0", "hydra.sweeper.sampler.seed=1", f"output_dir={tmp_path}"]
    command("run", "-m", *small(micro, "regime.transformer.optim.lr=interval(-0.1,0.1)"), *search)
    rows = table(tmp_path)
    assert {row["status"] for row in rows} == {"done", "failed"}
    best = min(float(row["val/loss"]) for row in rows if row["status"] == "done")
    assert yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())["best_value"] == best


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (["-m", "+search=ldr_rate", "trainer.devices=2"], "several local ranks"),
        (["-m", "hydra/sweeper=optuna"], "objective="),
        (["+search=ldr_rate"], "add -m"),
        (["objective=val/id_pos_centerd", "data.validation_clips=1"], "did you mean 'val/id_pos_centred'"),
    ],
)
def test_a_search_that_cannot_work_is_refused(line, message, tmp_path, refusal):
    assert message in refusal("run", "+experiment=ldr", *line, f"output_dir={tmp_path}")


def test_wandb_holds_config_scalars_and_videos_and_keeps_its_run_and_group(micro, tmp_path, no_login):
    command("run", "-m", *small(micro, "logger=wandb", "seed=0,1"), f"output_dir={tmp_path}")
    command("run", f"resume={tmp_path / '1'}", "steps=2")
    (first,), (second, resumed) = (sorted(tmp_path.glob(f"{job}/wandb/offline-run-*/*.wandb")) for job in "01")
    assert first.name != second.name == resumed.name  # the run's id
    for record in (first, second, resumed):
        held = record.read_bytes()
        assert all(text in held for text in (b"HistoryRegime", b"train/loss", b"val/loss", b"video-file"))
        assert f"{tmp_path.parent.name}/{tmp_path.name}".encode() in held
        assert list(record.parent.glob("files/media/videos/*.mp4"))


def test_a_run_that_only_began_keeps_its_wandb_run(micro, tmp_path, no_login):
    command("run", *small(micro, "logger=wandb", "steps=0"), f"output_dir={tmp_path}")
    first = (tmp_path / "wandb" / "run.json").read_text()
    command("run", f"resume={tmp_path}", "steps=1")
    assert (tmp_path / "wandb" / "run.json").read_text() == first


def test_a_sweep_records_no_argument_of_a_logger(micro, tmp_path, capsys):
    other = ["+logger.other._target_=lightning.pytorch.loggers.CSVLogger", f"+logger.other.save_dir={tmp_path}/hush"]
    command("run", "-m", *small(micro, *other, "+trainer.limit_val_batches=0"), f"output_dir={tmp_path}/sweep")
    assert list(tmp_path.glob("hush/*/*/metrics.csv"))
    assert "hush" not in capsys.readouterr().out
    assert not [file for file in tmp_path.glob("sweep/**/*.*") if file.is_file() and b"hush" in file.read_bytes()]


def test_an_objective_that_is_not_finite_fails_its_job(tmp_path):
    (tmp_path / "summary.json").write_text('{"val/teacher_gap": NaN}')
    with pytest.raises(UserError, match="is not finite"):
        sweep._objective(OmegaConf.create({"objective": "val/teacher_gap", "dry_run": False}), tmp_path)


def test_wandb_is_offline_without_a_login_and_only_for_itself(no_login, monkeypatch):
    from lightning_video.engine import WandbLogger

    monkeypatch.delenv("WANDB_MODE")
    assert WandbLogger()._wandb_init["mode"] == "offline"
    assert "WANDB_MODE" not in os.environ


def test_loggers_work_together(micro, tmp_path, no_login, caplog):
    other = ["+logger.other._target_=lightning.pytorch.loggers.CSVLogger", f"+logger.other.save_dir={tmp_path}/other"]
    command("run", *small(micro, "logger=[wandb,tensorboard,csv]", *other), f"output_dir={tmp_path}/run")
    run = RunDir(tmp_path / "run")
    (events,) = run.path.glob("tensorboard/events.*")
    assert all(text in events.read_bytes() for text in (b"HistoryRegime", b"train/loss", b"GIF89a"))
    assert list(run.path.glob("wandb/offline-run-*"))
    for file in (run.metrics_file, *tmp_path.glob("other/*/*/metrics.csv")):
        assert "train/loss" in file.read_text()
    assert list(tmp_path.glob("other/*/*/metrics.csv"))

    command("run", f"resume={run.path}", "steps=2")
    assert "CSVLogger, whose settings are not recorded" in caplog.text
    assert len(list(run.path.glob("tensorboard/events.*"))) == 2


def test_the_table_keeps_values_as_typed_and_the_page_has_no_absolute_path(micro, tmp_path):
    folder, values = SweepDir(tmp_path), ["007", "1.10", "1_000", "1e5", "-3", "-0.5"]
    for number, value in enumerate(values):
        typed = [f"text.prefix={value}", f"weights={micro}", f"data.path={tmp_path}/{number}"]
        folder.record(Job(number, typed, str(micro), "failed", f"'{tmp_path}/{number}' does not exist"))
    write_sweep_report(folder)
    assert [row["text.prefix"] for row in table(tmp_path)] == values
    page = (tmp_path / "report.html").read_text()
    assert str(tmp_path.parent) not in page
    assert f"weights={micro.name}" in page
