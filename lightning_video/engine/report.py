"""What a run shows of itself: labelled sample videos, `summary.json` and a table of scores."""

from pathlib import Path
from typing import Any

from lightning import Callback, Trainer

from lightning_video.core.files import write_json
from lightning_video.core.run_dir import RunDir
from lightning_video.core.video_out import comparison, write_video


def _by_subject(regime: Any) -> dict[str, dict[str, float]]:
    table: dict[str, dict[str, float]] = {subject: {} for subject in (*regime.baselines, "before", "")}
    for key, value in regime.scores.values.items():
        subject = next((subject for subject in table if key.endswith(f"_{subject}")), "")
        table[subject][key.removeprefix("val/").removesuffix(f"_{subject}")] = value
    return table


def _label(subject: str, product: str) -> str:
    return {"before": f"{product} before", "": f"{product} after"}.get(subject, subject.replace("_", " "))


def _figure(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0%}" if name in ("follows_prompt", "start_spread") else f"{value:.4g}"


def score_table(regime: Any) -> str:
    table = {subject: row for subject, row in _by_subject(regime).items() if row}
    names = list(dict.fromkeys(name for row in table.values() for name in row))
    lines = [["", *("calls a chunk" if name == "calls" else name for name in names)]]
    lines += [
        [_label(s, regime.product), *(_figure(name, row.get(name)) for name in names)] for s, row in table.items()
    ]
    if len(names) > 8:  # too many to stand side by side
        lines = [list(column) for column in zip(*lines, strict=True)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines)


def write_comparison(path: Path, regime: Any) -> None:
    scores, table, rows = regime.scores, _by_subject(regime), {}
    for subject in (*(given for given in scores.clips if given not in table), *table):  # what was given comes first
        if subject in scores.clips:
            row, notes = table.get(subject, {}), []
            for name, text in (
                ("calls", "{:.0f} network calls a chunk"),
                ("follows_prompt", "{:.0%} follow the prompt"),
                ("psnr", "{:.1f} dB"),
                ("hole_psnr", "{:.1f} dB in the hole"),
            ):
                notes += [text.format(row[name])] if name in row else []
            rows[", ".join([_label(subject, regime.product), *notes])] = scores.clips[subject]
    write_video(path, comparison(rows, scores.captions), regime.clip_format.fps)


def write_results(run: RunDir, regime: Any, step: int) -> None:
    if regime.scores.clips:
        write_comparison(run.comparison_file, regime)
    write_json(run.summary_file, {"step": step, **regime.scores.values})


class Report(Callback):
    """Writes a video at every validation, and logs the start's scores as step 0."""

    def __init__(self, run: RunDir) -> None:
        self.run = run

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            start = {f"val/{name}": value for name, value in _by_subject(pl_module)["before"].items()}
            for logger in trainer.loggers:
                logger.log_metrics(start, step=0)
        if trainer.is_global_zero and pl_module.scores.clips:
            write_comparison(self.run.sample_dir / f"step_{trainer.global_step:08d}.mp4", pl_module)
