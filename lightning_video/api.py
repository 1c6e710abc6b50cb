"""`fit`, `load` and `score`: the notebook API, and what the commands call."""

import dataclasses
from pathlib import Path
from typing import Any

from lightning_video import config
from lightning_video.core.errors import UserError, about
from lightning_video.core.run_dir import RunDir
from lightning_video.data.base import RegimeData
from lightning_video.regimes import Regime
from lightning_video.training.run import train
from lightning_video.training.score import validated
from lightning_video.training.settings import RunSettings


def fit(regime: Regime, data: RegimeData, **settings: Any) -> Path:
    """Train, and return the run directory.

    `steps` is required. `seed`, `name`, `output_dir`, `resume`, `strategy` and the other root keys of the `run` command
    mean the same here; every other keyword goes to Lightning's `Trainer`.
    """
    own = {field.name for field in dataclasses.fields(RunSettings)}
    trainer = {name: settings.pop(name) for name in list(settings) if name not in own}
    return train(regime, data, config.build({"trainer": trainer, **settings}, "", trust=True, kind=RunSettings))


def load(run: str | Path, *, ema: bool | None = None, trust: bool = False) -> Regime:
    """A run's result, ready to `generate` and `export`, on a GPU if there is one.

    Args:
        run: A run directory, or `starter:<name>`.
        ema: Take the moving average of the weights, or the last trained ones. By default, the average if there is one.
        trust: Allow the run's config to name code from outside this package.
    """
    regime, folder = described_by(run, trust, ema)
    return regime.restore(folder).on_best_device()


def score(regime: Regime, data: RegimeData, *, seed: int | None = None, **trainer: Any) -> dict[str, float]:
    """The regime's validation scores, and its baselines', on the held-out part of `data`, named as in `summary.json`.

    The regime may be loaded, trained or new, and is left as it was. Nothing is written but the data's cache.

    Args:
        seed: Of the noise. By default that of the regime's run, so that the run's own data gives its last scores.
        trainer: Further keywords go to Lightning's `Trainer`, which runs on one device.
    """
    if not (values := validated(regime, data, seed, trainer).values):
        raise UserError(
            f"this {type(data).__name__} holds nothing out, so there is nothing to score; raise its validation"
        )
    return values


def described_by(run: str | Path, trust: bool, ema: bool | None) -> tuple[Regime, RunDir]:
    """A run's regime, still without weights."""
    with about("run"):
        folder = RunDir.open(run)
    description = config.with_weights(folder.read_config()["regime"], folder.pinned)
    regime: Regime = config.build(description, "regime", trust=trust)
    if ema and regime.roles[regime.product].ema is None:
        raise UserError(f"ema=true, but this run kept no average; remove it, or train with regime.{regime.product}.ema")
    folder.live = ema is False
    return regime, folder
