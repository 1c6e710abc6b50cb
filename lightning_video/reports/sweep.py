"""A sweep's table of jobs, overrides and scores: as text, as `sweep.csv` and as `report.html`."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from lightning_video.core.run_dir import RunDir
from lightning_video.core.sweep_dir import Job, SweepDir
from lightning_video.core.tables import aligned, write_csv
from lightning_video.reports.charts import chart
from lightning_video.reports.page import video, write_page
from lightning_video.reports.reading import (
    INDEX_FORMAT,
    Table,
    curves_of,
    figure,
    read_json,
    score_lines,
    scores_of,
    training_minutes,
)

MOST_PRINTED = 6  # scores in the printed table; the files have all of them
MOST_VIDEOS = 24


class Result(NamedTuple):
    job: Job
    run: RunDir
    settings: dict[str, str]
    scores: Table

    @property
    def final(self) -> dict[str, float]:
        return self.scores.get("", {})


def _result(sweep: SweepDir, job: Job) -> Result:
    run = RunDir(sweep.path / job.run)
    settings = {key.lstrip("+"): value for key, _, value in (each.partition("=") for each in job.overrides)}
    return Result(job, run, settings, scores_of(run) if job.status == "done" else {})


def _short(text: str | None) -> str:
    """Round a long decimal that a sweeper chose. Anything else is shown as typed."""
    return f"{float(text):.4g}" if text and re.fullmatch(r"-?\d+\.\d{7,}(e[+-]\d+)?", text) else text or "-"


def _lines(results: list[Result], varied: list[str], names: list[str]) -> list[list[str]]:
    return [
        ["job", *varied, "status", *names, "minutes"],
        *(
            [str(job.number), *(_short(settings.get(key)) for key in varied), job.status]
            + [figure(name, scores.get("", {}).get(name)) for name in names]
            + [figure("minutes", training_minutes(run))]
            for job, run, settings, scores in results
        ),
    ]


def _details(sweep: SweepDir, result: Result, varied: list[str], shown: bool) -> dict[str, Any]:
    job, run, settings, scores = result
    index = read_json(run.sample_index_file, INDEX_FORMAT)
    return {
        "title": " ".join([f"Job {job.number}:", *(f"{key}={_short(settings.get(key))}" for key in varied)]),
        "error": job.error,
        "link": quote(Path(os.path.relpath(run.report_file, sweep.path)).as_posix()) * run.report_file.exists(),
        "scores": score_lines(scores, index.get("product", "model")),
        "video": video(run.comparison_file) if shown and scores and run.comparison_file.exists() else "",
        "captions": index.get("captions", []),
        "config": run.read_config() if run.exists() else {},
    }


def write_sweep_report(sweep: SweepDir) -> str:
    """Write `sweep.csv` and `report.html`, and return the table as text, with the cause of each failure."""
    results = [_result(sweep, job) for job in sweep.jobs()]
    keys = list(dict.fromkeys(key for each in results for key in each.settings if key != "output_dir"))
    varied = [key for key in keys if len({each.settings.get(key) for each in results}) > 1]
    objectives = [each.job.objective.removeprefix("val/") for each in results if each.job.objective]
    objectives += [best["metric"].removeprefix("val/") for each in results if (best := each.run.best())]
    names = list(dict.fromkeys([*objectives, *(name for each in results for name in each.final)]))
    write_csv(
        sweep.path / "sweep.csv",
        (
            {"job": job.number, **{key: settings.get(key) for key in varied}, "status": job.status}
            | {"error": job.error, "run": job.run}
            | {f"val/{n}_{s}".rstrip("_"): value for s in reversed(scores) for n, value in scores[s].items()}
            | {"minutes": training_minutes(run)}
            for job, run, settings, scores in results
        ),
    )
    curves = {f"job {each.job.number}": curves_of(each.run) for each in results}
    titles = [*(f"val/{name}" for name in names), "train/loss"]
    charts = [chart(title, {job: each.get(title, []) for job, each in curves.items()}) for title in titles]
    write_page(
        sweep.path / "report.html",
        "sweep.html",
        title=f"Sweep: {sweep.path.name}",
        common=" ".join(f"{key}={results[0].settings[key]}" for key in keys if key not in varied),
        table=_lines(results, varied, names),
        charts=list(filter(None, charts)),
        jobs=[_details(sweep, each, varied, n < MOST_VIDEOS) for n, each in enumerate(results)],
    )
    failures = [f"Job {each.job.number} failed: {each.job.error}" for each in results if each.job.error]
    return "\n\n".join([aligned(_lines(results, varied, names[:MOST_PRINTED]), left=len(varied) + 2), *failures])
