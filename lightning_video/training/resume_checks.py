"""Checking that a regime and its data fit the run that they resume."""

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
from lightning_video.training.changes import check_changes, check_rates, edited, refusal
from lightning_video.training.directory import Start
from lightning_video.training.messages import log
from lightning_video.training.pinned_weights import pin_weights
from lightning_video.training.resume import recorded
from lightning_video.training.settings import RunSettings, describe_run


def _follow(regime: Regime, data: RegimeData, run: RunDir) -> None:
    """Give the data the run's frame rate, which the regime's check needs before a checkpoint is chosen."""
    for path in reversed(run.checkpoints()):
        with suppress(UserError):  # it is reported when the directory is claimed
            if (checkpoint := read_checkpoint(path))["global_step"]:
                return data.follow(regime, checkpoint, run)


def prepare_resume(regime: Regime, data: RegimeData, settings: RunSettings) -> bool:
    """Pin the regime's weights, and refuse changes that a resume does not allow. Return whether this is one."""
    data.follow(regime, None)
    if (run := directory.resumed_run(settings)) is None:
        if not settings.dry_run:
            pin_weights(regime, {})
        return False
    saved = recorded(run)
    pin_weights(regime, config.weights_in(saved["regime"]))
    _follow(regime, data, run)
    check_changes(run, saved, describe_run(regime, data, settings), (data.past or {}).get("fps"))
    if settings.epochs is None:
        check_rates(run, saved, regime, max(by_step(run.checkpoint_dir, ".ckpt"), default=0), settings.steps)
    return True


def check_length(regime: Regime, start: Start, settings: RunSettings) -> None:
    """Check a resumed run's length and learning rates, once `epochs` has been converted to steps."""
    if settings.epochs is not None and start.resumed:
        if start.step > settings.steps:
            cause = f"epochs={settings.epochs} is {settings.steps} steps, but this run is at step {start.step} already"
            raise UserError(f"{cause}; give a larger number")
        check_rates(start.run, recorded(start.run), regime, start.step, settings.steps)


def check_finished(regime: Regime, data: RegimeData, start: Start, description: dict[str, Any]) -> None:
    """Refuse to report a finished run as done if its data has changed since."""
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
    """Adjust the batch size and accumulation, so that the global batch is the same when `ranks` ranks read batches."""
    wanted, each = start.global_batch, data.batch_size * regime.accumulate
    if wanted is None or wanted == each * ranks:
        return
    saved = start.run.read_config()
    now = (data.batch_size, regime.accumulate)
    if now != (saved["data"].get("batch_size", now[0]), saved["regime"].get("accumulate", now[1])):
        raise refusal(start.run, f"the global batch was {wanted} and is now {each * ranks}", "Put data.batch_size back")
    if wanted % ranks:
        raise refusal(
            start.run,
            f"{ranks} ranks cannot share the global batch of {wanted}",
            "Change trainer.devices or strategy.sequence",
        )
    data.batch_size = data.arguments["batch_size"] = math.gcd(wanted // ranks, data.batch_size)
    regime.accumulate = regime.arguments["accumulate"] = wanted // ranks // data.batch_size
    log.info("To keep the global batch: data.batch_size=%d, regime.accumulate=%d.", data.batch_size, regime.accumulate)
