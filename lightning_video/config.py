"""Objects to and from plain mappings whose `_target_` names a class by its public path."""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lightning_video.backbones.stored import canonical
from lightning_video.core.building import PARTIAL, PUBLIC, TARGET, UNRECORDED, build, check_keys, with_weights
from lightning_video.core.files import absolute
from lightning_video.core.option import joined

__all__ = ["TARGET", "build", "changes", "check_keys", "describe", "differences", "weights_in", "with_weights"]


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


def weights_in(node: Any, key: str = "") -> dict[str, str]:
    """Every source of weights that a description names, by dotted key."""
    if isinstance(node, Mapping):
        return {k: v for name, value in node.items() for k, v in weights_in(value, joined(key, name)).items()}
    return {key: node} if isinstance(node, str) and key.rpartition(".")[2] == "weights" else {}


class Change(NamedTuple):
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = ("set" if isinstance(v, Mapping) else "null" if v is None else str(v) for v in (self.old, self.new))
        old, new = (text if len(text) <= 160 else f"{text[:157]}..." for text in (old, new))
        return f"{self.key} was {old} and is now {new}"


def changes(old: Any, new: Any, key: str) -> Iterator[Change]:
    """A setting that `old` lacks is no change: the release that wrote it had none such.

    A further member of a collection, such as a loss term or a source, is one.
    """
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and old and isinstance(old[0], Mapping):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        yield from [Change(key, old, new)] * (old != new)
    elif TARGET in old and old[TARGET] != new.get(TARGET):
        yield Change(key, old[TARGET], new.get(TARGET))
    else:
        members = {} if TARGET in new else {name: each for name, each in new.items() if isinstance(each, Mapping)}
        for name in {**old, **members}:
            yield from changes(old.get(name), new.get(name), joined(key, name))


def differences(old: Any, new: Any, key: str) -> Iterator[str]:
    return map(str, changes(old, new, key))
