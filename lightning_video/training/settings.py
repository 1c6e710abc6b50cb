"""The settings of a run that belong to no regime."""

import dataclasses
from typing import Annotated, Any, Literal

from lightning.pytorch.loggers import Logger
from pydantic import BeforeValidator

from lightning_video import config
from lightning_video.core.option import Count, Location, Positive, Whole, option
from lightning_video.datasets.base import RegimeData
from lightning_video.engine import DDP, FSDP, DeepSpeed, TensorBoardLogger, WandbLogger
from lightning_video.engine.callbacks.checkpoints import KeepBest
from lightning_video.regimes import Regime

RECORDED = (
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
_STRATEGIES = {"ddp": DDP, "fsdp": FSDP, "deepspeed": DeepSpeed}
_LOGGERS: dict[str, Any] = {"csv": lambda: None, "wandb": WandbLogger, "tensorboard": TensorBoardLogger}


def _strategy(given: Any) -> Any:
    """Python may name a strategy as the command does."""
    return _STRATEGIES[given]() if isinstance(given, str) and given in _STRATEGIES else given


def _loggers(given: Any) -> Any:
    """Likewise, and it may list several."""
    if isinstance(given, list | tuple):
        return {f"logger_{n}": each for n, each in enumerate(filter(None, map(_loggers, given)), 1)} or None
    if isinstance(given, str) and given in _LOGGERS:
        return _LOGGERS[given]()
    return given or None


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
    strategy: Annotated[Literal["auto", "single"] | DDP | FSDP | DeepSpeed, BeforeValidator(_strategy)] = "auto"
    logger: Annotated[Logger | dict[str, Logger] | None, BeforeValidator(_loggers)] = None  # besides metrics.csv
    objective: str | None = None  # the score that the command returns
    trust: bool = False  # let a resumed run's config name code from outside this package
    trainer: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def loggers(self) -> list[Logger]:
        if isinstance(self.logger, dict):
            return list(self.logger.values())
        return [] if self.logger is None else [self.logger]


def describe_run(regime: Regime, data: RegimeData, settings: RunSettings) -> dict[str, Any]:
    """What config.yaml holds. Objects that were handed to the Trainer are not recorded.

    Another library's logger is recorded by name only, since its arguments may hold a key.
    """
    trainer = {k: v for k, v in settings.trainer.items() if k not in ("callbacks", "plugins", "profiler")}
    own = {name: getattr(settings, name) for name in RECORDED}
    return dict(config.describe({**own, "trainer": trainer, "regime": regime, "data": data}))
