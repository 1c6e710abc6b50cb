"""Fitting a regime and its data to the run that they go on with."""

import math
from contextlib import suppress
from typing import Any

from lightning_video import config
from lightning_video.core.checkpoint_file import read_checkpoint
from lightning_video.core.errors import UserError
from lightning_video.core.run_dir import RunDir, by_step
from lightning_video.datasets.base import RegimeData
from lightning_video.regimes import Regime
from lightning_video.training import directory
from lightning_video.training.bases import stand_on
from lightning_video.training.changes import check_changes, check_rates, edited, refusal
from lightning_video.training.directory import Start
from lightning_video.training.messages import log
from lightning_video.training.resume import recorded
from lightning_video.training.settings import RunSettings, describe_run


def _follow(regime: Regime, data: RegimeData, run: RunDir) -> None:
    """The regime's check needs the run's own frame rate, before the checkpoint to go on from has been chosen."""
    for path in reversed(run.checkpoints()):
        with suppress(UserError):  # it is reported when the directory is claimed
            if (checkpoint := read_checkpoint(path))["global_step"]:
                return data.follow(regime, checkpoint, run)


def settle(regime: Regime, data: RegimeData, settings: RunSettings) -> bool:
    """Fix which weights the regime means, and refuse what a resumed run cannot go on with. True for a resume."""
    data.follow(regime, None)
    if (run := directory.resumed_run(settings)) is None:
        if not settings.dry_run:
            stand_on(regime, {})
        return False
    saved = recorded(run)
    stand_on(regime, config.weights_in(saved["regime"]))
    _follow(regime, data, run)
    check_changes(run, saved, describe_run(regime, data, settings), (data.past or {}).get("fps"))
    if settings.epochs is None:
        check_rates(run, saved, regime, max(by_step(run.checkpoint_dir, ".ckpt"), default=0), settings.steps)
    return True


def check_length(regime: Regime, start: Start, settings: RunSettings) -> None:
    """For a resumed run, once `epochs` have been counted in steps."""
    if settings.epochs is not None and start.resumed:
        if start.step > settings.steps:
            cause = f"epochs={settings.epochs} is {settings.steps} steps, but this run is at step {start.step} already"
            raise UserError(f"{cause}; give a larger number")
        check_rates(start.run, recorded(start.run), regime, start.step, settings.steps)


def check_finished(regime: Regime, data: RegimeData, start: Start, description: dict[str, Any]) -> None:
    """A run that has done its steps must not pass for one on data that it has not seen."""
    if (changes := data.changes(regime)) is None and (files := edited(start.run, description["data"])):
        changes = ", ".join(f"{file} differs from the run's copy" for file in files.values())
    if changes:
        raise UserError(
            f"{start.run.path} has done its {start.step} steps, and its data has changed since: {changes}. "
            f"To train on that, resume with more than steps={start.step}, or start a new run in another output_dir"
        )
    if changes is None:
        log.info("Its data was not compared with the run's. To train on changed data, give a larger steps=.")


def keep_global_batch(regime: Regime, data: RegimeData, start: Start, ranks: int) -> None:
    """On another number of ranks, split the run's global batch anew."""
    wanted, each = start.global_batch, data.batch_size * regime.accumulate
    if wanted is None or wanted == each * ranks:
        return
    saved = start.run.read_config()
    now = (data.batch_size, regime.accumulate)
    if now != (saved["data"].get("batch_size", now[0]), saved["regime"].get("accumulate", now[1])):
        raise refusal(start.run, f"the global batch was {wanted} and is now {each * ranks}", "Put data.batch_size back")
    if wanted % ranks:
        raise refusal(start.run, f"{ranks} ranks cannot share the global batch of {wanted}", "Change trainer.devices")
    data.batch_size = data.arguments["batch_size"] = math.gcd(wanted // ranks, data.batch_size)
    regime.accumulate = regime.arguments["accumulate"] = wanted // ranks // data.batch_size
    log.info("To keep the global batch: data.batch_size=%d, regime.accumulate=%d.", data.batch_size, regime.accumulate)
