"""Checkpoints on one device: which are kept, and what failures leave behind."""

import functools
import json
import resource
import signal
from unittest import mock

import filelock
import pytest
import torch

import lightning_video as lv
from lightning_video.core.run_dir import RunDir
from lightning_video.regimes import HistoryRegime
from tests.distributed.faults import around, before_step
from tests.tiny import UNSCORED, assert_same_weights, command, overrides, summary, train


def names(folder):
    return [int(path.stem.removeprefix("step_")) for path in RunDir(folder).checkpoints()]


@pytest.fixture(scope="module")
def small(micro):
    return [f"weights={micro}", "regime.sampler.steps=1"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The run that stopped ones are compared with, trained once for each line of settings."""
    return functools.cache(lambda *settings: train("history", tmp_path_factory.mktemp("whole"), *settings))


def test_the_last_few_and_the_best_are_kept(tmp_path):
    """The rate is high enough to spoil the starter, so the first validation is the best."""
    keep = ["keep_last=2", "keep_best={metric:val/loss}", "validate_every=1", "regime.transformer.optim.lr=0.05"]
    run = train("history", tmp_path, "steps=5", *keep)
    best = json.loads((run / "checkpoints" / "best.json").read_text())
    assert names(run) == [1, 4, 5]
    assert best["value"] < summary(run)["val/loss"]
    chosen = run / "checkpoints" / best["checkpoint"]
    again = train("history", tmp_path / "again", "steps=1", f"weights={run}@best")
    assert summary(again)["val/loss_before"] == pytest.approx(best["value"])
    assert not torch.equal(*(lv.load(each).generate("a", frames=1).frames for each in (chosen, run)))


def test_an_unknown_best_metric_is_refused_before_training(tmp_path, refusal):
    assert "'val/loss'" in refusal("run", *overrides("history", "keep_best={metric:val/los}"), f"output_dir={tmp_path}")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_the_resume_is_exact(number, small, undisturbed, tmp_path):
    handler = signal.getsignal(number)
    with before_step(1, lambda: signal.raise_signal(number)), pytest.raises(SystemExit) as stop:
        train("history", tmp_path / "stopped", *small, "steps=4")
    assert (stop.value.code, names(tmp_path / "stopped")) == (128 + number, [2])
    assert signal.getsignal(number) == handler
    command("run", f"resume={tmp_path / 'stopped'}")
    assert_same_weights(tmp_path / "stopped", undisturbed(*small, "steps=4"))


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:99999] + b"rot" + data[100002:]]
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(damage, tmp_path):
    run = train("history", tmp_path, "steps=3", "checkpoint_every=1", UNSCORED)
    newest = RunDir(run).checkpoints()[-1]
    expected = torch.load(newest, weights_only=True)["state_dict"]
    newest.write_bytes(damage(newest.read_bytes()))
    command("run", f"resume={run}")
    assert f"{newest} is damaged" in (run / "run.log").read_text()
    torch.testing.assert_close(torch.load(newest, weights_only=True)["state_dict"], expected, atol=0, rtol=0)
    assert len(list(run.glob("checkpoints/*.damaged"))) == 1


def test_a_write_that_fails_is_loud_and_loses_nothing(tmp_path, refusal):
    run = train("history", tmp_path, "keep_last=1")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4_000_000, limits[1]))  # the write fails midway, as on a full disk
    try:
        assert "could not be written (File too large)" in refusal("run", f"resume={run}", "steps=3")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    # A read-only folder does not stop root, so its error is put in.
    with mock.patch(
        "lightning_video.engine.checkpoint_io.write_file", side_effect=PermissionError(13, "Permission denied")
    ):
        assert "could not be written (Permission denied)" in refusal("run", f"resume={run}", "steps=3")
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step_00000002.ckpt"]
    command("run", f"resume={run}", "steps=3")
    assert summary(run)["step"] == 3


def test_a_run_in_progress_is_locked(small, tmp_path, refusal):
    run = train("history", tmp_path, *small, UNSCORED)
    with filelock.FileLock(run / ".lock"):
        assert "another process" in refusal("run", f"resume={run}", "steps=3")


def test_another_precision_or_batch_is_named(small, tmp_path, refusal):
    run = train("history", tmp_path, *small, UNSCORED)
    assert "trainer.precision was" in refusal("run", f"resume={run}", "steps=3", "trainer.precision=bf16-mixed")
    assert "global batch was 2" in refusal(
        "run", *overrides("history", *small, UNSCORED, "steps=3", "data.batch_size=4"), f"resume={run}"
    )


def test_a_skipped_update_delays_a_checkpoint(small, tmp_path):
    def losses(original, self, *args):
        return {
            name: loss + (torch.inf if self.global_step == 2 else 0) for name, loss in original(self, *args).items()
        }

    with around(HistoryRegime, "losses", losses):
        assert names(train("history", tmp_path, *small, "steps=5", "checkpoint_every=3")) == [4, 5]


@pytest.mark.parametrize("step", [2, 3])
def test_a_stop_changes_no_row_of_the_metrics(step, small, undisturbed, tmp_path):
    settings = [*small, "steps=5", "validate_every=2", "trainer.log_every_n_steps=2"]
    with before_step(step - 1, lambda: signal.raise_signal(signal.SIGTERM)), pytest.raises(SystemExit):
        train("history", tmp_path / "stopped", *settings)
    command("run", f"resume={tmp_path / 'stopped'}")
    whole = undisturbed(*settings)
    assert (tmp_path / "stopped" / "metrics.csv").read_text() == (whole / "metrics.csv").read_text()


@pytest.mark.parametrize("step", [0, 2, 3], ids=["first", "between", "last"])
def test_a_signal_ends_a_validation_after_its_batch_and_the_resume_repeats_it(step, small, undisturbed, tmp_path):
    settings = [*small, "steps=3", "validate_every=2", "data.validation_clips=3", "data.validation_batch_size=1"]
    settings += ["regime.transformer.ema={decay:0.5}", "keep_best={metric:val/loss}"]
    batches = []

    def validate(original, self, *args):
        if self.global_step == step:
            batches.append(signal.raise_signal(signal.SIGTERM))
        original(self, *args)

    with around(HistoryRegime, "validate", validate), pytest.raises(SystemExit):
        train("history", stopped := tmp_path / "stopped", *settings)
    assert len(batches) == 1
    assert not RunDir(stopped).summary_file.exists()
    command("run", f"resume={stopped}")
    assert_same_weights(stopped, whole := undisturbed(*settings))
    assert summary(stopped) == summary(whole)
    assert RunDir(stopped).best() == RunDir(whole).best()
    assert lv.load(stopped).scores.values == lv.load(whole).scores.values
    assert (stopped / "metrics.csv").read_text() == (whole / "metrics.csv").read_text()
