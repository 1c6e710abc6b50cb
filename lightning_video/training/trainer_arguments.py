"""Translating Lightning's Trainer arguments into a run's settings: accumulation, clipping, epochs and validation."""

import dataclasses
import logging
from contextlib import ExitStack

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_video.core.errors import UserError
from lightning_video.datasets.base import RegimeData
from lightning_video.engine.role import Role
from lightning_video.regimes import Regime
from lightning_video.training.launch import Launch
from lightning_video.training.settings import RunSettings

_LIMITS = {"overfit_batches": 0.0, "limit_train_batches": 1.0}  # of an epoch's length, with the value that sets none


def move_trainer_arguments(regime: Regime, settings: RunSettings) -> RunSettings:
    """Move the Trainer's accumulation and clipping into the regime's arguments, where a run records them."""
    trainer, changes = dict(settings.trainer), dict[str, object]()
    if (batches := trainer.pop("accumulate_grad_batches", None)) is not None:
        if type(batches) is not int or batches < 1:
            raise UserError(f"trainer.accumulate_grad_batches={batches} is not valid; give a whole number, 1 or more")
        if "accumulate" not in regime.arguments:
            raise UserError(f"trainer.accumulate_grad_batches: give {type(regime).__name__} the argument accumulate")
        changes["accumulate"] = batches
    for name, whole in _LIMITS.items():
        if isinstance(share := trainer.get(name), float) and share != whole:
            raise UserError(f"trainer.{name}={share} is a share, but a run counts steps; give a number of batches")
    if trainer.pop("gradient_clip_algorithm", None) not in (None, "norm"):
        raise UserError("trainer.gradient_clip_algorithm: a role clips its gradient's norm; remove it")
    if (clip := trainer.pop("gradient_clip_val", None)) is not None:
        if type(clip) not in (int, float) or not 0 <= clip < float("inf"):
            raise UserError(f"trainer.gradient_clip_val={clip} is not valid; give a number, or 0 for no clipping")
        for name in (name for name, role in regime.roles.items() if role.optim):
            if not (isinstance(role := regime.arguments.get(name), Role) and role.optim):
                raise UserError(f"trainer.gradient_clip_val: {name} is no argument of the regime; set its optim's clip")
            changes[name] = dataclasses.replace(role, optim=dataclasses.replace(role.optim, clip=clip or None))
    if changes:
        regime.rebuild(**changes)
    return dataclasses.replace(settings, trainer=trainer)


def _stops_early(settings: RunSettings) -> bool:
    return any(isinstance(each, EarlyStopping) for each in settings.own_callbacks)


def needs_epochs(settings: RunSettings) -> bool:
    """Whether the epoch's length is needed: for `epochs`, or to validate each epoch for a monitoring callback."""
    ranks = any(isinstance(each, ModelCheckpoint) and each.monitor for each in settings.own_callbacks)
    return settings.epochs is not None or _stops_early(settings) or (ranks and settings.validate_every is None)


def epochs_to_steps(regime: Regime, data: RegimeData, launch: Launch) -> RunSettings:
    """Return the settings with epochs converted to steps. This fills the cache, since only usable clips count."""
    settings, trainer, name = launch.settings, launch.probe, type(data).__name__
    with ExitStack() as undo:
        undo.callback(logging.disable, logging.root.manager.disable)
        undo.callback(setattr, regime, "trainer", None)
        logging.disable(logging.WARNING)  # the real setup repeats these messages
        trainer.strategy.connect(regime)
        regime.trainer = data.trainer = trainer
        data.setup("fit")
        if _stops_early(settings) and not data.val_dataloader():
            raise UserError(f"EarlyStopping decides at validations, and this {name} holds nothing out; hold some out")
    limits = [limit for name in _LIMITS if type(limit := settings.trainer.get(name)) is int]
    if (epoch := min(filter(None, [data.epoch, *limits]), default=None)) is None:
        if settings.epochs or (_stops_early(settings) and settings.validate_every is None):
            instead = "steps" if settings.epochs else "validate_every, for EarlyStopping"
            raise UserError(f"{name} makes new samples without end, and so has no epochs; give {instead}")
        return settings
    if least := launch.arguments["min_epochs"]:  # Lightning would wait for its one epoch to end
        launch.arguments |= {"min_epochs": 0, "min_steps": max(least * epoch, launch.arguments.get("min_steps") or 0)}
    watched = needs_epochs(dataclasses.replace(settings, epochs=None))
    return dataclasses.replace(
        settings,
        steps=settings.epochs * epoch if settings.epochs else settings.steps,
        validate_every=settings.validate_every or (epoch if watched else None),
    )
