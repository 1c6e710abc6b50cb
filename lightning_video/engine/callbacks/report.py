"""Writing a run's results: labelled sample videos, `summary.json`, a table of scores and `report.html`."""

import logging
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer

from lightning_video.core.errors import UserError, WriteError
from lightning_video.core.files import write_json
from lightning_video.core.run_dir import RunDir
from lightning_video.core.tables import aligned
from lightning_video.engine.callbacks.trackers import Tracker
from lightning_video.engine.module import RoleModule
from lightning_video.media.video_out import comparison, write_video
from lightning_video.reports.reading import INDEX_FORMAT, Table, by_subject, label, score_lines
from lightning_video.reports.run import write_run_report

log = logging.getLogger(__name__)


def _by_subject(regime: RoleModule) -> Table:
    return by_subject(regime.scores.values, regime.baselines)


def score_table(regime: RoleModule) -> str:
    return aligned(score_lines(_by_subject(regime), regime.main_role, most_columns=6))


def write_comparison(path: Path, regime: RoleModule) -> None:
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
            rows[", ".join([label(subject, regime.main_role), *notes])] = scores.clips[subject]
    write_video(path, comparison(rows, scores.captions), regime.clip_format.fps)


def _write_index(run: RunDir, regime: RoleModule) -> None:
    """Write the main role, baselines and captions that the report needs."""
    index = {"product": regime.main_role, "baselines": list(regime.baselines), "captions": list(regime.scores.captions)}
    write_json(run.sample_index_file, {"format": INDEX_FORMAT, **index})


def write_results(run: RunDir, regime: RoleModule, step: int) -> None:
    try:
        write_json(run.summary_file, {"step": step, **regime.scores.values})
        _write_index(run, regime)
        if regime.scores.clips:
            write_comparison(run.comparison_file, regime)
    except WriteError as error:
        raise UserError(
            f"could not write {error.filename} ({error.strerror}). The run is saved; free some space, and finish it "
            f"with resume={run.path}"
        ) from error


def refresh_report(run: RunDir) -> None:
    """Rewrite report.html. A failure, such as from a damaged file, must not end training."""
    try:
        write_run_report(run)
    except (OSError, ValueError, KeyError, TypeError) as error:
        log.warning("%s could not be written (%s: %s).", run.report_file, type(error).__name__, error)


class Report(Callback):
    """Writes a video at every validation, logs the start's scores as step 0, and keeps the report up to date."""

    def __init__(self, run: RunDir) -> None:
        self.run, self._stale, self._began = run, False, False

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.scores.interrupted:
            return
        if trainer.sanity_checking:
            start = {f"val/{name}": value for name, value in _by_subject(pl_module)["before"].items()}
            for logger in trainer.loggers:
                logger.log_metrics(start, step=0)
        if not trainer.is_global_zero:
            return
        self._stale = True
        try:
            self._show(trainer, pl_module)
        except Exception as error:  # no sample is worth the steps since the last checkpoint
            log.warning("Step %d has no sample video, and training goes on: %s", trainer.global_step, error)

    def _show(self, trainer: Trainer, regime: RoleModule) -> None:
        _write_index(self.run, regime)
        if regime.scores.clips:
            write_comparison(video := self.run.sample_dir / f"step_{trainer.global_step:08d}.mp4", regime)
            for logger in trainer.loggers:
                if isinstance(logger, Tracker):
                    logger.show(video, trainer.global_step)

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        """Refresh the report here, because Lightning logs a validation's scores only after its last hook."""
        self._began = True
        if self._stale:
            refresh_report(self.run)
            self._stale = False

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if self._began and trainer.is_global_zero:
            refresh_report(self.run)
