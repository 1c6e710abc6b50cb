"""Objects as plain mappings whose `_target_` names a class, as a run's config and a checkpoint hold them."""

import dataclasses
import functools
import importlib
import inspect
import os
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
from diffusers import ConfigMixin
from torch import Tensor, nn

from lightning_video.backbones.own import OwnNetwork
from lightning_video.backbones.stored import canonical
from lightning_video.core.building import PARTIAL, PUBLIC, TARGET, UNRECORDED
from lightning_video.core.files import absolute


def _target(kind: type) -> str:
    for module in map(importlib.import_module, PUBLIC):
        if kind.__name__ in module.__all__ and getattr(module, kind.__name__) is kind:
            return f"{module.__name__}.{kind.__name__}"
    return f"{kind.__module__}.{kind.__qualname__}"


def _hides_contents(value: Any) -> bool:
    """Whether an object holds more than the signature of its `__init__` shows."""
    if isinstance(value, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return type(value).__module__.startswith("torch.")
    return isinstance(value, Tensor | Enum) or not hasattr(value, "__dict__")


def describe(value: Any, name: str = "") -> Any:
    """Turn an object into a config, the inverse of `build`, with all defaults written out and paths absolute."""
    if isinstance(value, np.generic):  # a checkpoint that held a NumPy number would not load
        return describe(value.item(), name)
    if isinstance(value, Enum) and isinstance(value, str | int):
        return describe(value.value, name)
    if isinstance(value, os.PathLike):
        return str(absolute(os.fspath(value)))
    if isinstance(value, str):
        is_path = name in ("path", "cache") or name.endswith("_path")
        return canonical(value) if name == "weights" else str(absolute(value)) if is_path else value
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, list | tuple):
        return [describe(item, name) for item in value]
    if isinstance(value, Mapping):
        return {key: describe(item, str(key)) for key, item in value.items()}
    if isinstance(value, OwnNetwork):
        return describe(value.module)
    if isinstance(value, functools.partial):
        return describe(value.func) | describe(value.keywords)
    if inspect.isfunction(value) or inspect.isclass(value):
        return {TARGET: f"{value.__module__}.{value.__qualname__}", PARTIAL: True}
    if dataclasses.is_dataclass(value):
        arguments = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "recorded"):  # it has arguments that a config cannot hold
        arguments = value.recorded()
    elif hasattr(value, "arguments"):
        arguments = value.arguments
    elif isinstance(value, ConfigMixin):
        arguments = {key: value.config[key] for key in inspect.signature(type(value)).parameters if key in value.config}
    elif _hides_contents(value):
        arguments = {UNRECORDED: True}
    else:
        takes = inspect.signature(type(value).__init__).parameters.values()
        named = [each for each in takes if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        arguments = {UNRECORDED: True} if named[1:] else {}
    return {TARGET: _target(type(value)), **describe(arguments)}
