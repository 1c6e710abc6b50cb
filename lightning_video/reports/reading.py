"""Reading curves and scores from a run directory."""

import csv
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning_video.core.checkpoint_file import check_format
from lightning_video.core.run_dir import RunDir

INDEX_FORMAT = 1  # the format number of samples/index.json
SHARES = ("follows_prompt", "start_spread")  # scores that are shown as percentages

Table = dict[str, dict[str, float]]  # subject -> score -> value


def read_json(path: Path, format: int | None = None) -> dict[str, Any]:
    """Read a JSON object, or return an empty one if the run has not written the file."""
    if not path.exists():
        return {}
    found = dict(json.loads(path.read_bytes()))
    if format is not None:
        check_format(found.get("format"), format, path)
    return found


def curves_of(run: RunDir, file: Path | None = None) -> dict[str, list[tuple[float, float]]]:
    """Each logged name's values by step. An unfinished last line, which a kill may leave, is ignored."""
    file = file or run.metrics_file
    text = file.read_text(encoding="utf-8") if file.exists() else ""
    curves: dict[str, dict[float, float]] = defaultdict(dict)
    for row in csv.DictReader(text.rpartition("\n")[0].splitlines()):
        step = float(row.pop("step"))
        for name, value in row.items():
            if value:
                curves[name][step] = float(value)
    return {name: sorted(points.items()) for name, points in curves.items()}


def training_minutes(run: RunDir) -> float | None:
    """The time of the run's logged steps, without validation and saving."""
    points = curves_of(run, run.path / "speed.csv").get("speed/step_seconds", [])
    spans = itertools.pairwise([(0.0, 0.0), *points])
    return sum((step - before) * seconds for (before, _), (step, seconds) in spans) / 60 if points else None


def by_subject(scores: Mapping[str, float], baselines: Iterable[str]) -> Table:
    """Group `val/<score>_<subject>` by subject: a baseline, "before" for step 0, or "" for the trained network."""
    table: Table = {subject: {} for subject in (*baselines, "before", "")}
    for key, value in scores.items():
        subject = next((subject for subject in table if key.endswith(f"_{subject}")), "")
        table[subject][key.removeprefix("val/").removesuffix(f"_{subject}")] = value
    return table


def scores_of(run: RunDir) -> Table:
    """The scores of the run's summary, or else of its latest validation."""
    latest = read_json(run.summary_file) or {name: points[-1][1] for name, points in curves_of(run).items()}
    baselines = read_json(run.sample_index_file, INDEX_FORMAT).get("baselines", ())
    return by_subject({name: value for name, value in latest.items() if name.startswith("val/")}, baselines)


def label(subject: str, main_role: str) -> str:
    return {"before": f"{main_role} before", "": f"{main_role} after"}.get(subject, subject.replace("_", " "))


def figure(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0%}" if name.partition("_at_")[0] in SHARES else f"{value:.4g}"


def score_lines(table: Table, main_role: str, most_columns: int = 8) -> list[list[str]]:
    """The cells of a score table, with a row for each subject. It is transposed if there are too many scores."""
    table = {subject: row for subject, row in table.items() if row}
    names = list(dict.fromkeys(name for row in table.values() for name in row))
    lines = [["", *("calls a chunk" if name == "calls" else name for name in names)]]
    lines += [[label(s, main_role), *(figure(name, row.get(name)) for name in names)] for s, row in table.items()]
    return [list(column) for column in zip(*lines, strict=True)] if len(names) > most_columns else lines
