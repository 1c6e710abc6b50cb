"""`metrics.csv`, which every run writes."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import loggers
from lightning.pytorch.utilities import rank_zero_only

from lightning_video.core.files import write_text, writing


class MetricsFile(loggers.Logger):
    """Writes `metrics.csv`. Unlike Lightning's CSV logger, it continues the file from the resumed step."""

    name, version = "metrics", ""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.rows: list[dict[str, Any]] = []
        self.columns: list[str] = []

    def resume(self, step: int, losses: Mapping[str, float] | None) -> None:
        """Drop the rows after `step`, and rewrite its own from `losses`, as a kill or a stop may have changed it."""
        lines = self.path.read_text().rpartition("\n")[0].splitlines() if self.path.exists() else []
        rows = [{name: value for name, value in row.items() if value} for row in csv.DictReader(lines)]
        self.rows = [row for row in rows if int(row["step"]) < step]
        if losses is not None:
            self.rows.append({"step": step} | {name: torch.tensor(value).item() for name, value in losses.items()})
        self.rows += [row for row in rows if int(row["step"]) == step and "train/loss" not in row]

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since config.yaml holds the settings."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": int(step or 0), **{name: value for name, value in metrics.items() if name != "epoch"}}
        self.rows.append(row)
        if set(row) <= set(self.columns):
            with writing(self.path), self.path.open("a", newline="") as file:
                csv.DictWriter(file, self.columns, lineterminator="\n").writerow(row)
            return
        self.columns = sorted({name for row in self.rows for name in row})
        writer = csv.DictWriter(text := io.StringIO(), self.columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        write_text(self.path, text.getvalue())
