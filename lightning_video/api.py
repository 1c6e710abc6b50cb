"""`fit`, `load` and `score`: the notebook API, and what the commands call."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, IterableDataset

from lightning_video import config
from lightning_video.backbones import ldr_files
from lightning_video.backbones.export.converted import convert as convert
from lightning_video.core.errors import UserError
from lightning_video.core.files import absolute
from lightning_video.core.run_dir import RunDir
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.in_memory import Clips
from lightning_video.methods.base_model import regime_from
from lightning_video.methods.opening import open_run
from lightning_video.regimes import LDRRegime, Regime
from lightning_video.training.resume import Resumed
from lightning_video.training.run import train
from lightning_video.training.score import validated
from lightning_video.training.settings import RunSettings, in_epochs


def fit(regime: Regime | None = None, data: Any = None, **settings: Any) -> Path:
    """Train, and return the run directory.

    `steps` or `epochs`, `seed`, `output_dir`, `resume`, `logger` and the other root keys of the `run` command mean the
    same here; other keywords go to Lightning's `Trainer`. With `resume`, whatever is left out is the run's own.
    A distillation is by default validated every 200 steps, and keeps the checkpoint with the lowest `val/teacher_gap`.

    The same call can be made twice. It trains anew from the starting weights, into a new directory; or, if `output_dir`
    holds a run with the same settings, it goes on with that run.

    Args:
        data: A data module, or a list or dataset for `data.Clips`.
    """
    own = {field.name for field in dataclasses.fields(RunSettings)}
    trainer = {name: settings.pop(name) for name in list(settings) if name not in own}
    settings = in_epochs(settings, "steps" in settings)
    data = None if data is None else _module_of(data)
    if not isinstance(regime, Regime | None):
        raise UserError(f"regime: a {type(regime).__name__} is no Regime; build one from lightning_video.regimes")
    if settings.get("resume") is None and (named := settings.get("output_dir")) and _has_checkpoint(named):
        settings["resume"] = named
    if settings.get("resume") is not None:
        resumed = Resumed(settings["resume"], bool(settings.get("trust")))
        chosen = resumed.settings(settings, trainer)
        regime, data = regime or resumed.built("regime"), data or resumed.built("data")
    elif regime is None or data is None:
        raise UserError("fit needs a regime and its data; pass both, or resume=<a run directory>")
    else:
        given = {"trainer": trainer, **regime.run_defaults(), **settings}
        chosen = config.build(given, "", trust=True, kind=RunSettings)
    if not (isinstance(regime, Regime) and isinstance(data, RegimeData)):
        raise UserError(f"resume: the config.yaml of {chosen.resume} describes no regime or no data; restore it")
    if chosen.dry_run:
        return train(type(regime)(**regime.arguments) if hasattr(regime, "networks") else regime, data, chosen)
    earlier = regime.run_dir
    _make_ready(regime)
    try:
        return train(regime, data, chosen, keep_weights=True)
    finally:  # without weights, the call was refused or the run had done its steps
        latest = regime.run_dir or earlier
        if not hasattr(regime, "networks") and latest is not None and _has_checkpoint(latest):
            open_run(regime, RunDir(latest))


def _module_of(data: Any) -> RegimeData:
    if isinstance(data, DataLoader | IterableDataset | LightningDataModule) and not isinstance(data, RegimeData):
        raise UserError(
            f"data: a run orders its samples itself, which a {type(data).__name__} does not allow; give a list or a "
            "map-style dataset of (frames, caption), or use lightning.Trainer, which takes any loader"
        )
    return data if isinstance(data, RegimeData) else Clips(os.fspath(data) if isinstance(data, os.PathLike) else data)


def _has_checkpoint(folder: str | Path) -> bool:
    return (run := RunDir(absolute(folder))).exists() and bool(run.checkpoints())


def _make_ready(regime: Regime) -> None:
    """Weights are dropped only if a run directory has what was trained."""
    if not hasattr(regime, "networks"):
        return
    if regime.loaded:
        name = type(regime).__name__
        raise UserError(f"a loaded run cannot be trained; use fit(resume=<run>), or {name}.from_pretrained(<run>)")
    if regime.run_dir is None:
        raise UserError("this regime has weights that no run directory holds, which would be lost; build a new one")
    regime.rebuild()


def regime_at(source: str | Path, trust: bool, ema: bool | None, **encoders: str) -> tuple[Regime, RunDir | None]:
    """Build the regime of whatever `load` and `generate` take, without weights. Only a run has a directory."""
    if ldr_files.is_original(path := absolute(source)):
        if ema:
            raise UserError("ema=true, but a checkpoint of the original LDR holds no average; remove it")
        for name in encoders:
            raise UserError(f"{name}.weights has no effect, as LDR has no such encoder; remove it")
        return LDRRegime.from_original(path), None
    return regime_from(source, trust, ema, **encoders)


def load(
    run: str | Path, *, device: str | torch.device | None = None, ema: bool | None = None, trust: bool = False
) -> Regime:
    """A run's result, ready to `generate` and `export`.

    Args:
        run: A run directory or `starter:<name>`; or, only to generate, a base model or an export.
        device: Such as `cpu` or `cuda:1`. By default a GPU, if there is one.
        ema: Take the moving average of the weights, or the last trained ones. By default, the average if there is one.
        trust: Allow the run's config to name code from outside this package.
    """
    return open_run(*regime_at(run, trust, ema), device)


def score(regime: Regime, data: Any, *, seed: int | None = None, **trainer: Any) -> dict[str, float]:
    """The regime's validation scores, and its baselines', on the held-out part of `data`, named as in `summary.json`.

    The regime may be loaded, trained or new, and is left as it was. Nothing is written but the data's cache.

    Args:
        seed: Of the noise. By default that of the regime's run, which with the run's data and its
            `limit_val_batches` gives its last scores.
        trainer: Further keywords go to Lightning's `Trainer`, which runs on one device.
    """
    if not (values := validated(regime, data := _module_of(data), seed, trainer).values):
        raise UserError(
            f"this {type(data).__name__} holds nothing out, so there is nothing to score; raise its validation"
        )
    return values
