"""Reporting on a run's footage and filling its cache, ahead of the run."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_video.core.errors import UserError
from lightning_video.core.files import absolute
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.clips import ClipData
from lightning_video.datasets.folder import VideoFolder
from lightning_video.datasets.report import check_folder, write_report
from lightning_video.methods.latent import LatentRegime
from lightning_video.methods.samples import prepared
from lightning_video.regimes import Regime
from lightning_video.training.launch import Launch
from lightning_video.training.messages import log, messages
from lightning_video.training.settings import RunSettings


def prepare(regime: Regime, data: RegimeData, settings: RunSettings, check: Callable[[Any], None]) -> None:
    """Check the data, write its report and fill its cache, as `ClipData.datasets` does at the start of a run.

    Args:
        check: The regime's check of the data.
    """
    if not isinstance(data, ClipData) or not isinstance(data, regime.data_kind):
        raise UserError(
            f"data: there is nothing to prepare for {type(regime).__name__} on {type(data).__name__}; "
            "choose an experiment that trains on captioned clips, and add data=folder"
        )
    if settings.resume is not None:
        raise UserError("resume: prepare goes on from the cache by itself; remove resume")
    with messages():
        launch = Launch(settings)
        folder = absolute(settings.output_dir or Path("runs", "prepare", time.strftime("%Y-%m-%d_%H-%M-%S")))
        data.must_hold_out = settings.watches_held_out_loss
        check(data)
        launch.join()
        if not launch.is_leader:
            log.setLevel("ERROR")
        launch.led(lambda: check_folder(folder))
        needs = data.settle(regime, ranks := launch.sharing(), check)
        if (builder := needs.builder) is not None:
            launch.led(lambda: builder.check(folder))
        if isinstance(data, VideoFolder):
            launch.led(lambda: write_report(folder, data))
        if settings.dry_run:
            log.info("No weights were loaded and nothing was encoded.")
            return
        data.fill(needs, ranks)
        if settings.samples and settings.samples.prompts and isinstance(regime, LatentRegime):
            prepared(settings.samples, regime, data)  # for the cache, so that the run loads no text encoder
        made, whose = data.cache.made, " on this rank" * (ranks.size > 1)
        log.info("Encoded %d clips and %d captions%s.", made["latents"] + made["pixels"], made["text"], whose)
        log.info("Cache:         %s", data.cache.root)
        if builder is not None:
            launch.led(lambda: builder.write(folder, data.splits))
