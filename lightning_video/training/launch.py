"""Starting a run's ranks, and building its Trainer."""

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.imports import _IS_INTERACTIVE
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from lightning_video import config
from lightning_video.core.errors import UserError
from lightning_video.datasets.ranks import Ranks
from lightning_video.engine import DDP, DeepSpeed
from lightning_video.engine.callbacks.progress import StepBar
from lightning_video.engine.checkpoint_io import OneFile
from lightning_video.engine.strategy_hooks import StrategyHooks, on_rank_zero
from lightning_video.training.messages import log
from lightning_video.training.settings import RunSettings

T = TypeVar("T")

# Trainer arguments that a run sets itself, with what to use instead.
_RESERVED = {
    "max_steps": "steps",
    "max_epochs": "epochs",
    "max_time": "steps, or a signal, which saves the run",
    "val_check_interval": "validate_every",
    "check_val_every_n_epoch": "validate_every",
    "default_root_dir": "output_dir",
    "enable_checkpointing": "checkpoint_every",
    "use_distributed_sampler": "data.batch_size",
    "logger": "logger",
    "enable_autolog_hparams": "logger",
    "strategy": "strategy",
}
_DEFAULTS = {
    "accelerator": "auto",
    "devices": 1,
    "num_nodes": 1,
    "precision": "32-true",
    "min_epochs": 0,  # beside min_steps Lightning would make it 1, and a run's one epoch has no end
    "log_every_n_steps": 10,
    "num_sanity_val_steps": -1,
    "enable_model_summary": False,
}
_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
_PLACEMENT = ("accelerator", "devices", "num_nodes")


def _trainer(given: dict[str, Any], **arguments: Any) -> Trainer:
    try:
        return Trainer(**arguments)
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        listed = ", ".join(f"trainer.{name}={value}" for name, value in given.items() if value != _DEFAULTS.get(name))
        raise UserError(f"Lightning refuses {listed}: {error}") from error


def _arguments(given: dict[str, Any]) -> dict[str, Any]:
    config.check_keys(given, Trainer, "trainer")
    for name in given.keys() & _RESERVED:
        raise UserError(f"trainer.{name} is set by the run itself; use {_RESERVED[name]}")
    arguments: dict[str, Any] = _DEFAULTS | given
    if arguments["accelerator"] == "auto":  # Apple's MPS has no float64, which the losses use
        arguments["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    if arguments["precision"] not in _PRECISIONS:
        raise UserError(f"trainer.precision={given['precision']} is not supported; use {', '.join(_PRECISIONS)}")
    for name in ("log_every_n_steps", "num_nodes"):
        if not isinstance(arguments[name], int) or arguments[name] < 1:
            raise UserError(f"trainer.{name}={arguments[name]} is not valid; it must be a whole number, 1 or more")
    return arguments


def _environment() -> list[Any]:
    """Under SLURM, turn off Lightning's requeue, which would save its own checkpoint inside a signal handler."""
    slurm = SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()
    return [SLURMEnvironment(auto_requeue=False)] if slurm else []


class Launch:
    """The ranks of a run. They are started before training, so that rank 0 alone decides on the directory."""

    def __init__(self, settings: RunSettings) -> None:
        self.settings, self.arguments = settings, _arguments(settings.trainer)
        devices, on_gpu = self.arguments["devices"], self.arguments["accelerator"] in ("cuda", "gpu")
        if settings.dry_run and on_gpu and isinstance(devices, int) and devices > (count := torch.cuda.device_count()):
            log.warning("This machine has %d GPUs, and could not make this run on %d.", count, devices)
            self.arguments["accelerator"] = "cpu"  # a plan for another machine is checked all the same
        given = getattr(settings.strategy, "arguments", {})
        self._group = DDP(**{name: given[name] for name in ("sequence", "timeout") if name in given})
        placement = {name: self.arguments[name] for name in _PLACEMENT}
        quiet = {"barebones": True, "plugins": _environment()}
        probe = _trainer(settings.trainer, **placement, **quiet, strategy="auto")
        self.ranks, self.probe = probe.num_devices * probe.num_nodes, probe
        self.strategy: Any = settings.strategy
        self.replicas = self.hooks.replicas(self.ranks)
        if self.ranks > 1:
            self._check_several()
            self.probe = _trainer(settings.trainer, **placement, **quiet, strategy=self._group)
            self.strategy = DDP() if self.strategy == "auto" else self.strategy
        launcher = TorchElasticEnvironment() if TorchElasticEnvironment.detect() else next(iter(_environment()), None)
        if launcher is not None and launcher.world_size() != self.ranks:
            raise UserError(
                f"the launcher started {launcher.world_size()} ranks, but trainer.devices and trainer.num_nodes make "
                f"{self.ranks}; start one task for each device"
            )

    def _check_several(self) -> None:
        if _IS_INTERACTIVE:
            raise UserError(
                f"a notebook cannot start {self.ranks} ranks; pass devices=1, or begin the run with steps=0 and go on "
                "in a shell: python -m lightning_video.run resume=<run> steps=... trainer.devices=..."
            )
        if self.strategy == "single":
            raise UserError(f"strategy=single cannot use {self.ranks} ranks; choose ddp, fsdp or deepspeed")
        if os.environ.get("SUBMITIT_EXECUTOR") == "local":
            raise UserError("submitit_local runs one rank a job; set trainer.devices=1, or leave the launcher out")

    @property
    def hooks(self) -> StrategyHooks:
        return self.strategy if isinstance(self.strategy, StrategyHooks) else StrategyHooks()

    @property
    def is_leader(self) -> bool:
        return self.ranks == 1 or self._group.is_global_zero

    def join(self) -> None:
        """Start the other ranks of this node, unless a launcher has, and wait for all of them."""
        if self.ranks > 1:
            assert self._group.launcher is not None
            try:
                self._group.launcher.launch(self._group.setup_environment, trainer=self.probe)
            except ValueError as error:
                raise UserError(f"trainer.devices and trainer.num_nodes do not fit the launcher: {error}") from error

    def led(self, decide: Callable[[], T]) -> T:
        return decide() if self.ranks == 1 else on_rank_zero(self._group, decide)

    def divided(self, check: Callable[[int, int], object]) -> None:
        """Run `check(rank, ranks)` on every rank. If any raises a `UserError`, all raise the first."""
        if self.ranks == 1:
            check(0, 1)
            return
        errors: list[UserError | None] = [None] * self.ranks
        own = None
        try:
            check(self._group.global_rank, self.ranks)
        except UserError as error:
            own = error
        torch.distributed.all_gather_object(errors, own)
        for first in filter(None, errors):
            raise first

    def sharing(self) -> Ranks:
        """Return the `Ranks` for work that is divided between them without a Trainer."""
        return Ranks.of(self.probe.strategy)

    def trainer(self, callbacks: list[Callback], loggers: list[Logger], dry: bool = False) -> Trainer:
        """Build the Trainer. A `dry` one serves only to check the arguments."""
        arguments, settings = dict(self.arguments), self.settings
        callbacks = [*callbacks, *settings.own_callbacks, *(arguments.pop("callbacks", None) or [])]
        if arguments.get("enable_progress_bar", True):
            callbacks.append(StepBar(settings.steps))
        plugins = [*_environment(), *(arguments.pop("plugins", None) or [])]
        if dry or not self.hooks.shards:
            plugins.append(OneFile())
        if arguments["precision"] == "16-mixed" and (dry or not isinstance(self.strategy, DeepSpeed)):
            # Given the flag, Lightning would refuse it under FSDP, and quietly take bf16 on a CPU.
            scaled = MixedPrecision(arguments.pop("precision"), "cpu" if arguments["accelerator"] == "cpu" else "cuda")
            if dry or isinstance(self.strategy, str):
                plugins.append(scaled)
            else:
                self.strategy.precision_plugin = scaled
        return _trainer(
            settings.trainer,
            strategy="auto" if dry or isinstance(self.strategy, str) else self.strategy,
            max_steps=settings.steps,
            val_check_interval=settings.validate_every or sys.maxsize,
            check_val_every_n_epoch=None,
            use_distributed_sampler=False,
            enable_autolog_hparams=False,  # a run logs all its settings, not only the regime's
            callbacks=callbacks,
            logger=loggers,
            plugins=plugins,
            **arguments,
        )
