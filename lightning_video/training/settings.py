"""The settings of a run that belong to no regime."""

import dataclasses
from typing import Any, Literal

from lightning.pytorch.loggers import Logger

from lightning_video import config
from lightning_video.core.option import Count, Location, Positive, Whole, option
from lightning_video.data.base import RegimeData
from lightning_video.engine import DDP, FSDP, DeepSpeed
from lightning_video.engine.checkpoints import KeepBest
from lightning_video.regimes import Regime

_RECORDED = (
    "name",
    "seed",
    "steps",
    "checkpoint_every",
    "keep_last",
    "keep_best",
    "validate_every",
    "tf32",
    "strategy",
    "logger",
)


@option
class RunSettings:
    steps: Whole  # 0 scores and saves the start
    name: str = "run"
    seed: Whole = 0
    checkpoint_every: Count = 500
    keep_last: Count = 2
    keep_best: KeepBest | None = None
    validate_every: Count | None = None  # besides the start and the end
    output_dir: Location | None = None
    resume: Location | None = None
    dry_run: bool = False
    device_memory: Positive | None = None  # GB that a dry run has to fit; by default the GPU's
    profile: bool = False  # trace three steps into <run>/profile
    tf32: bool = False  # let a GPU round the inputs of fp32 matrix products
    strategy: Literal["auto", "single"] | DDP | FSDP | DeepSpeed = "auto"
    logger: Logger | None = None  # besides metrics.csv
    trainer: dict[str, Any] = dataclasses.field(default_factory=dict)


def describe_run(regime: Regime, data: RegimeData, settings: RunSettings) -> dict[str, Any]:
    """What config.yaml holds. Objects that were handed to the Trainer are not recorded."""
    trainer = {k: v for k, v in settings.trainer.items() if k not in ("callbacks", "plugins", "profiler")}
    own = {name: getattr(settings, name) for name in _RECORDED}
    if not hasattr(settings.logger, "arguments"):
        own["logger"] = None
    return dict(config.describe({**own, "trainer": trainer, "regime": regime, "data": data}))
