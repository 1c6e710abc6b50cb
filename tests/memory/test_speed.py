"""A run's own figures, on a clock that the test moves."""

import csv

import pytest

from lightning_video.datasets.clips import Samples
from lightning_video.engine.callbacks import speed
from lightning_video.regimes import HistoryRegime
from tests.tiny import command, train


def test_waiting_is_told_from_stepping_and_neither_includes_validation_or_saving(tmp_path, monkeypatch):
    clock = [1.0]

    def lasting(owner, name, seconds):
        method = getattr(owner, name)

        def timed(*args, **kwargs):
            clock[0] += seconds
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, timed)

    monkeypatch.setattr(speed, "perf_counter", lambda: clock[0])
    lasting(Samples, "__getitem__", 0.5)  # two for each step
    lasting(HistoryRegime, "losses", 3)
    lasting(HistoryRegime, "validate", 100)
    lasting(HistoryRegime, "fingerprints", 1000)  # for each checkpoint
    small = ["weights=null", "model.num_layers=1", "regime.sampler.steps=1", "trainer.log_every_n_steps=2"]
    run = train("history", tmp_path, *small, "steps=6", "checkpoint_every=3", "validate_every=3")

    def rows():
        return [{k: float(v) for k, v in row.items()} for row in csv.DictReader((run / "speed.csv").open())]

    first, middle, _ = rows()
    assert 0.1 < middle.pop("speed/peak_memory_gb") < 100
    assert middle == pytest.approx(
        {"step": 4, "speed/step_seconds": 4, "speed/data_wait_seconds": 1, "speed/samples_per_second": 0.5}
    )
    assert "Speed: 0.5 samples a second, 25% of the time waiting for data." in (run / "run.log").read_text()
    assert "speed/" not in (run / "metrics.csv").read_text()
    command("run", f"resume={run}", "steps=7")
    assert [row["step"] for row in rows()] == [2, 4, 6, 7]
    assert rows()[0] == first
