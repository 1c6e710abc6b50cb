"""The settings of a run that belong to no regime."""

import dataclasses
from typing import Annotated, Any, Literal

from lightning import Callback
from lightning.pytorch.loggers import Logger
from pydantic import BeforeValidator

from lightning_video import config
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Location, Positive, Whole, global_seed, option
from lightning_video.datasets.base import RegimeData
from lightning_video.engine import DDP, FSDP, DeepSpeed, TensorBoardLogger, WandbLogger
from lightning_video.engine.callbacks.checkpoints import KeepBest
from lightning_video.methods.samples import Samples
from lightning_video.regimes import Regime

RECORDED = (
    "name",
    "seed",
    "steps",
    "checkpoint_every",
    "keep_last",
    "keep_best",
    "validate_every",
    "export_every",
    "samples",
    "tf32",
    "strategy",
    "logger",
)
UNCOUNTED = 10**9  # `steps`, until the data tells how many `epochs` make
_STRATEGIES = {"ddp": DDP, "fsdp": FSDP, "deepspeed": DeepSpeed}
_LOGGERS: dict[str, Any] = {"csv": lambda: None, "wandb": WandbLogger, "tensorboard": TensorBoardLogger}


def _strategy(given: Any) -> Any:
    return _STRATEGIES[given]() if isinstance(given, str) and given in _STRATEGIES else given


def _loggers(given: Any) -> Any:
    """Build loggers from a name, a logger, or a list of either."""
    if isinstance(given, list | tuple):
        return {f"logger_{n}": each for n, each in enumerate(filter(None, map(_loggers, given)), 1)} or None
    if isinstance(given, str) and given in _LOGGERS:
        return _LOGGERS[given]()
    return given or None


def _callbacks(given: Any) -> Any:
    """Turn a callback, or a list of them as a Trainer takes, into a dict."""
    listed = [given] if isinstance(given, Callback) else given or {}
    return {f"callback_{n}": each for n, each in enumerate(listed, 1)} if isinstance(listed, list | tuple) else listed


@option
class RunSettings:
    steps: Whole  # 0 scores and saves the start
    epochs: Count | None = None  # passes over the data, from which `steps` then follows
    name: str = "run"
    seed: Whole = dataclasses.field(default_factory=global_seed)
    checkpoint_every: Count = 500
    keep_last: Count | None = 2  # None keeps every checkpoint
    keep_best: KeepBest | None = None
    validate_every: Count | None = None  # besides the start and the end
    export_every: Count | None = None  # steps between LoRA files
    samples: Samples | None = None
    output_dir: Location | None = None
    resume: Location | None = None
    dry_run: bool = False
    device_memory: Positive | None = None  # GB that a dry run has to fit; by default the GPU's
    profile: bool = False  # trace three steps into <run>/profile
    tf32: bool = False  # let a GPU round the inputs of fp32 matrix products
    strategy: Annotated[Literal["auto", "single"] | DDP | FSDP | DeepSpeed, BeforeValidator(_strategy)] = "auto"
    logger: Annotated[Logger | dict[str, Logger] | None, BeforeValidator(_loggers)] = None  # besides metrics.csv
    callbacks: Annotated[dict[str, Callback | None], BeforeValidator(_callbacks)] = dataclasses.field(
        default_factory=dict
    )
    objective: str | None = None  # the score that the command returns
    trust: bool = False  # let a resumed run's config name code from outside this package
    trainer: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.samples == Samples():  # the command's config lists every key, and sets none
            object.__setattr__(self, "samples", None)

    @property
    def loggers(self) -> list[Logger]:
        if isinstance(self.logger, dict):
            return list(self.logger.values())
        return [] if self.logger is None else [self.logger]

    @property
    def watches_held_out_loss(self) -> bool:
        """Whether a checkpoint, an early stop or a sweeper goes by `val/loss`."""
        names = [self.objective, self.keep_best and self.keep_best.metric]
        names += [getattr(each, "monitor", None) for each in self.own_callbacks]
        return any(str(name).startswith("val/loss") for name in names)

    @property
    def own_callbacks(self) -> list[Callback]:
        return [each for each in self.callbacks.values() if each is not None]


def in_epochs(given: dict[str, Any], names_steps: bool) -> dict[str, Any]:
    """Return the `given` settings, with `epochs`, if it is set, overriding any default for `steps`."""
    if given.get("epochs") is None:
        return given
    if names_steps:
        raise UserError("steps and epochs exclude each other; remove one")
    return given | {"steps": UNCOUNTED}


def describe_run(regime: Regime, data: RegimeData, settings: RunSettings) -> dict[str, Any]:
    """Return the contents of config.yaml. Objects that were handed to the Trainer are not recorded.

    Another library's logger is recorded by name only, since its arguments may hold a key.
    """
    trainer = {k: v for k, v in settings.trainer.items() if k not in ("callbacks", "plugins", "profiler")}
    own = {name: getattr(settings, name) for name in RECORDED}
    return dict(config.describe({**own, "trainer": trainer, "regime": regime, "data": data}))
