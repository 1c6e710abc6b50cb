"""From a composed config to a run. Errors name the key as the user typed it."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from lightning_video import config
from lightning_video.backbones.provenance import step_list_of
from lightning_video.backbones.stored import read_config
from lightning_video.cli.command import CONF, plain
from lightning_video.core.building import check_trusted
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError, about, suggestion
from lightning_video.datasets.base import RegimeData
from lightning_video.engine import DDP
from lightning_video.regimes import Regime
from lightning_video.training.changes import carried, refusal
from lightning_video.training.prepare import prepare
from lightning_video.training.resume import Resumed
from lightning_video.training.run import train
from lightning_video.training.settings import RunSettings, in_epochs
from lightning_video.weights.lora import Lora

_SETTINGS = [field.name for field in dataclasses.fields(RunSettings)]


def _check_root_keys(composed: DictConfig, typed: Sequence[str]) -> None:
    """Hydra accepts any key after a `+`. One that is no run setting and that nothing refers to would do nothing."""
    referred = re.findall(r"\$\{(\w+)[.}]", OmegaConf.to_yaml(composed))
    known = {*_SETTINGS, "regime", "data", *referred}
    for key in map(str, composed):
        if key not in known and composed[key] is not None:
            raise UserError(f"{key} is not a setting of this experiment; {suggestion(key, known)}")
    if composed.get("weights") is not None and any(key.split(".")[0] == "model" for key in typed):
        raise UserError(f"model has no effect, since weights={composed.weights} has its own size; add weights=null")


def _after_student(values: dict[str, Any], typed: Sequence[str]) -> dict[str, Any]:
    """Let a student with a step list keep it under DMD, in place of a pyramid that is only the default."""
    regime = values["regime"] if isinstance(values["regime"], dict) else {}
    if not ("critic" in regime and "pyramid" in regime.get("sampler", ())) or any(
        "sampler" in re.split("[./]", k) for k in typed
    ):
        return values
    with about("weights"):
        listed = step_list_of(values.get("weights"))
    if listed and not listed["history"]:
        listed |= dict.fromkeys(("dropout", "corruption", "saturation"))
    untyped = {name: value for name, value in listed.items() if not _is_typed(f"regime.{name}", typed)}
    check_trusted(untyped, "weights")
    return values | {"regime": regime | untyped}


def _values(composed: DictConfig) -> dict[str, Any]:
    """`data=folder` lists these keys for all regimes, though some have readers that do not take them."""
    values = plain(composed)
    for key in ("path", "sources", "reductions", "lengths"):
        if isinstance(values["data"], dict) and values["data"].get(key) in (None, []):
            values["data"].pop(key, None)
    return values | {"logger": _apart(values.get("logger"))}


def _objects(values: dict[str, Any]) -> tuple[Regime, RegimeData]:
    for key in ("model", "codec", "text", "lora"):  # first on their own, so that errors name these keys
        config.build(values.get(key), key, trust=True, kind=Lora if key == "lora" else None)
    with torch.random.fork_rng(devices=[]):  # a module of the user's own draws its weights as it is built
        torch.default_generator.manual_seed(seed_of(values["seed"]))
        regime, data = (config.build(values[key], key, trust=True) for key in ("regime", "data"))
    for key, value, kind in (("regime", regime, Regime), ("data", data, RegimeData)):
        if not isinstance(value, kind):
            choices = ", ".join(sorted(path.stem for path in (CONF / key).glob("[a-z]*.yaml")))
            raise UserError(f"{key}={values[key]} describes no {kind.__name__}; choose from: {choices}")
    for key in ("weights", "teacher"):
        if isinstance(values.get(key), str):
            with about(key):
                read_config(values[key], regime.part)
    return regime, data


def _apart(logger: Any) -> Any:
    """`logger=[wandb,tensorboard]` merges the files, which leaves one logger among the settings of the other."""
    if not isinstance(logger, dict) or logger.get(config.TARGET) != "lightning_video.engine.WandbLogger":
        return logger
    others = {name: value for name, value in logger.items() if isinstance(value, dict)}
    return {"wandb": {k: v for k, v in logger.items() if k not in others}, **others} if others else logger


def _with_strategy(settings: dict[str, Any], before: Any = None) -> dict[str, Any]:
    """Complete a strategy of which only settings were typed, from the strategy `before` or else as DDP."""
    if not isinstance(given := settings.get("strategy"), dict) or config.TARGET in given:
        return settings
    return settings | {"strategy": (before if isinstance(before, dict) else config.describe(DDP())) | given}


def _settings(values: dict[str, Any], typed: Sequence[str] = ()) -> RunSettings:
    given = in_epochs(_with_strategy({key: values[key] for key in _SETTINGS if key in values}), "steps" in typed)
    settings: RunSettings = config.build(given, "", trust=True, kind=RunSettings)
    return settings


def _put(saved: Any, values: Any, names: Sequence[str]) -> Any:
    """`saved`, with what `values` has under the dotted key that `names` make up."""
    if not isinstance(values, dict):
        return values
    saved = saved if isinstance(saved, dict) else {}
    return saved | {name: _put(saved.get(name), values.get(name), names[1:]) for name in names[:1] or values}


def _resumed_objects(resumed: Resumed, values: dict[str, Any], typed: Sequence[str]) -> list[Any]:
    """Whether they may differ from the run's own is checked when training begins."""
    if _names_experiment(values):  # then none of the run's values is used, and none needs trust
        objects = []
        for key in ("regime", "data"):
            named = config.describe(config.build(values[key], key, trust=True))
            own = carried(resumed.saved[key], named, key, lambda _, name: _is_typed(name, typed))
            objects.append(config.build(config.with_weights(own, resumed.run.pinned), key, trust=True))
        return objects
    for key in typed:
        if key.startswith(("regime.", "data.")):
            resumed.saved = _put(resumed.saved, values, key.split("."))
        elif key.split(".")[0] not in _SETTINGS and not (key == "data" and "data.path" in typed):
            raise refusal(resumed.run, f"{key} cannot change", "Remove it")
    return [resumed.built("regime"), resumed.built("data")]


def _resume(values: dict[str, Any], typed: Sequence[str], sweep: Path | None) -> Path:
    """The run's own config.yaml decides, apart from what the command line names."""
    resumed = Resumed(values["resume"], trust=values["trust"] is True)
    changed = {key: values[key] for key in _SETTINGS if key in {name.split(".")[0] for name in typed}}
    for key in (key for key in typed if key.startswith("samples.")):  # its other settings stay the run's
        resumed.saved = _put(resumed.saved, values, key.split("."))
        changed["samples"] = resumed.saved["samples"]
    before = None if "strategy" in typed else resumed.saved.get("strategy")
    changed = in_epochs(_with_strategy(changed, before), "steps" in typed)
    trainer = {name: value for name, value in values["trainer"].items() if _is_typed(f"trainer.{name}", typed)}
    settings = resumed.settings(changed | {key: values[key] for key in ("resume", "objective")}, trainer)
    regime, data = _resumed_objects(resumed, values, typed)
    if not (isinstance(regime, Regime) and isinstance(data, RegimeData)):
        raise refusal(resumed.run, "these settings describe no regime or no data", "Give the run's own")
    return train(regime, data, settings, sweep)


def _names_experiment(values: dict[str, Any]) -> bool:
    return isinstance(values["regime"], dict) and config.TARGET in values["regime"]


def _is_typed(key: str, typed: Sequence[str]) -> bool:
    """Also by a short name, as `text.prefix` is for `regime.text.prefix`, or by one of its own settings."""
    return any(f".{key}".endswith(f".{each}") or each.startswith(f"{key}.") for each in typed if "." in each)


def _typed(overrides: Sequence[str]) -> list[str]:
    return [override.lstrip("+~").partition("=")[0] for override in overrides]


def prepare_experiment(composed: DictConfig, overrides: Sequence[str], has_model: bool) -> None:
    """Without an experiment the model is only a placeholder, so it is not checked against the encoders."""
    _check_root_keys(composed, _typed(overrides))
    values = _values(composed)
    regime, data = _objects(values)
    check = regime.check if has_model else getattr(regime, "check_data", regime.check)
    prepare(regime, data, _settings(values), check)


def run_experiment(composed: DictConfig, overrides: Sequence[str], job_dir: Path | None, sweep: Path | None) -> Path:
    """`job_dir` is the directory that the sweep has set aside for this job."""
    typed = _typed(overrides)
    if composed.resume is None or OmegaConf.select(composed, f"regime.{config.TARGET}"):
        _check_root_keys(composed, typed)
    values = _after_student(_values(composed), typed)
    if values["resume"] is not None:
        return _resume(values, typed, sweep)
    if values["regime"] is None:
        raise UserError("no experiment is chosen; add one, such as +experiment=dmd; --help lists them all")
    settings = _settings(values | ({} if job_dir is None else {"output_dir": job_dir}), typed)
    return train(*_objects(values), settings, sweep)
