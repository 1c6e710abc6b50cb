"""A run's report: scores beside baselines, samples over time, curves and config."""

from pathlib import Path
from typing import Any

from lightning_video.core.run_dir import RunDir, by_step
from lightning_video.reports.charts import Chart, chart
from lightning_video.reports.page import video, write_page
from lightning_video.reports.reading import INDEX_FORMAT, curves_of, figure, label, read_json, score_lines, scores_of

PROMPTS_FORMAT = 1  # the format number of samples/prompts/index.json
BASE_SAMPLE = "base"  # the name of a prompt's sample of the model that a run starts from
MOST_SAMPLES = 8
LOG_LINES = 300


def _spread(videos: list[Path]) -> list[Path]:
    """Pick up to `MOST_SAMPLES` evenly spaced videos, including the first and the last."""
    last = len(videos) - 1
    return [videos[n] for n in sorted({round(n * last / (MOST_SAMPLES - 1)) for n in range(MOST_SAMPLES) if videos})]


def _setting(name: str, value: Any) -> str:
    if name == "loras":
        return "through " + ", ".join(f"{Path(each['path']).name} at {each['strength']:g}" for each in value)
    if name == "size":
        return f"{value[1]} wide, {value[0]} high"
    return f"{name} {Path(value).name if name in ('input', 'last') else repr(value)}"


def _prompt(run: RunDir, entry: dict[str, Any]) -> dict[str, Any]:
    """One of the run's own prompts, with its samples from the base model on."""
    settings, folder = dict(entry["settings"]), run.prompt_dir / Path(entry["folder"]).name
    texts = {"prompt": entry["prompt"]} | ({"negative": settings.pop("negative")} if "negative" in settings else {})
    suffix = ".png" if settings.get("frames") == 1 else ".mp4"
    steps = {path: f"Step {step}" for step, path in by_step(folder, suffix).items()}
    files = dict.fromkeys(folder.glob(BASE_SAMPLE + suffix), "Base model") | {p: steps[p] for p in _spread(list(steps))}
    return {
        "captions": texts,  # which keep any slashes
        "settings": "; ".join(_setting(name, value) for name, value in settings.items()),
        "samples": [(text, video(path)) for path, text in files.items()],
    }


def _charts(run: RunDir, main_role: str) -> dict[str, list[Chart]]:
    curves, table = curves_of(run), scores_of(run)
    scores = []
    for name in table[""] or table["before"]:
        levels = {label(s, main_role): row[name] for s, row in table.items() if s not in ("", "before") and name in row}
        scores.append(chart(f"val/{name}", {main_role: curves.get(f"val/{name}", [])}, levels))
    others = [chart(name, {name: points}) for name, points in curves.items() if not name.startswith("val/")]
    return {"Scores by step": list(filter(None, scores)), "Training": list(filter(None, others))}


def write_run_report(run: RunDir) -> Path:
    config, index = run.read_config(), read_json(run.sample_index_file, INDEX_FORMAT)
    main_role, summary = index.get("product", "model"), read_json(run.summary_file)
    logged = max((points[-1][0] for points in curves_of(run).values()), default=0)
    evaluation = read_json(run.path / "eval" / "scores.json", format=1)
    evaluated = {name: value for name, value in evaluation.get("scores", {}).items() if not name.startswith("val/")}
    log = run.log_file.read_text(encoding="utf-8", errors="replace").splitlines() if run.log_file.exists() else []
    samples = _spread(list(by_step(run.sample_dir, ".mp4").values()))
    write_page(
        run.report_file,
        "run.html",
        title=f"{config['name']}: {run.path.name}",
        regime=config["regime"]["_target_"].rpartition(".")[2],
        state=f"finished at step {summary['step']}" if summary else f"at step {logged:.0f} of {config['steps']}",
        best=read_json(run.best_file),
        warnings=list(dict.fromkeys(line for line in log if line.startswith("Warning:"))),
        scores=score_lines(scores_of(run), main_role),
        evaluated=[["score", "value"], *([name, figure(name, value)] for name, value in evaluated.items())],
        evaluated_at=evaluation.get("step"),
        samples=[(int(path.stem.removeprefix("step_")), video(path)) for path in reversed(samples)],
        prompts=[_prompt(run, each) for each in read_json(run.prompt_index_file, PROMPTS_FORMAT).get("prompts", ())],
        captions=index.get("captions", []),
        charts=_charts(run, main_role),
        config=config,
        environment=read_json(run.environment_file),
        log="\n".join(log[-LOG_LINES:]),
    )
    return run.report_file
