"""Objects to and from plain mappings whose `_target_` names a class by its public path."""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from lightning_video.core.building import PARTIAL, PUBLIC, TARGET, UNRECORDED, build, check_keys, with_weights
from lightning_video.core.files import absolute
from lightning_video.core.option import joined
from lightning_video.models.stored import canonical

__all__ = ["TARGET", "build", "check_keys", "describe", "differences", "weights_in", "with_weights"]


def _target(kind: type) -> str:
    for module in map(importlib.import_module, PUBLIC):
        if kind.__name__ in module.__all__ and getattr(module, kind.__name__) is kind:
            return f"{module.__name__}.{kind.__name__}"
    return f"{kind.__module__}.{kind.__qualname__}"


def describe(value: Any, name: str = "") -> Any:
    """The inverse of `build`, with every default written out and every path made absolute."""
    if isinstance(value, str):
        is_path = name in ("path", "cache") or name.endswith("_path")
        return canonical(value) if name == "weights" else str(absolute(value)) if is_path else value
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, list | tuple):
        return [describe(item, name) for item in value]
    if isinstance(value, Mapping):
        return {key: describe(item, key) for key, item in value.items()}
    if isinstance(value, functools.partial):
        return describe(value.func) | describe(value.keywords)
    if inspect.isfunction(value):
        return {TARGET: f"{value.__module__}.{value.__qualname__}", PARTIAL: True}
    if dataclasses.is_dataclass(value):
        arguments = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "recorded"):  # it has arguments that a config cannot hold
        arguments = value.recorded()
    elif hasattr(value, "arguments"):
        arguments = value.arguments
    else:
        takes = inspect.signature(type(value).__init__).parameters.values()
        named = [each for each in takes if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        arguments = {UNRECORDED: True} if named[1:] else {}
    return {TARGET: _target(type(value)), **describe(arguments)}


def weights_in(node: Any) -> Iterator[str]:
    """Every source of weights that a description names."""
    if isinstance(node, Mapping):
        for name, value in node.items():
            yield from [value] if name == "weights" and value else weights_in(value)


def differences(old: Any, new: Any, key: str) -> Iterator[str]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        # A class's setting that an older release did not write has had its default all along.
        for name in old if TARGET in old else {**old, **new}:
            yield from differences(old.get(name), new.get(name), joined(key, name))
    elif old != new:
        shown = ["set" if isinstance(value, Mapping) else "null" if value is None else value for value in (old, new)]
        yield f"{key} was {shown[0]} and is now {shown[1]}"
