"""Objects to and from plain mappings whose `_target_` names a class by its public path."""

import dataclasses
import importlib
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightning_video.core.errors import UserError, about, suggestion
from lightning_video.core.files import absolute
from lightning_video.core.option import explained, joined
from lightning_video.models.stored import canonical

TARGET = "_target_"
_PUBLIC = [f"lightning_video.{name}" for name in ("options", "regimes", "data", "engine")]


def _locate(target: str, trust: bool) -> Any:
    module, _, name = str(target).rpartition(".")
    if module in _PUBLIC:
        known = importlib.import_module(module).__all__
        if name not in known:
            raise UserError(f"{module} has no '{name}'; {suggestion(name, known)}")
    elif not trust:
        raise UserError(f"'{target}' is code from outside lightning_video; if you trust this run, pass trust=true")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"'{target}' cannot be imported ({error}); correct the name") from error


def _option_class(annotation: Any) -> Any:
    """The first option class that an annotation admits, so that a mapping need not name it."""
    found = [kind for kind in (annotation, *typing.get_args(annotation)) if dataclasses.is_dataclass(kind)]
    return found[0] if found else None


def check_keys(names: Mapping[str, Any], call: Callable[..., Any], key: str) -> None:
    """Refuse, by dotted key, names that `call` does not take and required ones that are missing."""
    parameters = inspect.signature(call).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for name in names:
        if name not in parameters and not takes_any:
            raise UserError(f"{joined(key, name)} is not a setting; {suggestion(str(name), parameters)}")


def _member_class(annotation: Any) -> Any:
    """The same for the values of a mapping."""
    return _option_class(typing.get_args(annotation)[1]) if typing.get_origin(annotation) is dict else None


def build(node: Any, key: str, *, trust: bool, kind: Any = None) -> Any:
    """The object that `node` describes. `key` is its dotted name, for errors; `kind` its class if it names none."""
    if not isinstance(node, Mapping):
        return node
    if TARGET not in node and kind is None:
        return {name: build(value, joined(key, name), trust=trust) for name, value in node.items()}
    if TARGET in node:
        with about(joined(key, TARGET)):
            kind = _locate(node[TARGET], trust)
    given = {name: value for name, value in node.items() if name != TARGET}
    check_keys(given, kind, key)
    hints, arguments = {name: p.annotation for name, p in inspect.signature(kind).parameters.items()}, {}
    for name, value in given.items():
        own, hint = joined(key, name), hints.get(name)
        if isinstance(value, Mapping) and (member := _member_class(hint)):
            arguments[name] = {k: build(v, joined(own, k), trust=trust, kind=member) for k, v in value.items()}
        else:
            arguments[name] = build(value, own, trust=trust, kind=_option_class(hint))
    with explained(key, given), about(key):
        return kind(**arguments)


def _target(kind: type) -> str:
    for module in map(importlib.import_module, _PUBLIC):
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
    if dataclasses.is_dataclass(value):
        arguments = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        arguments = getattr(value, "arguments", {})
    return {TARGET: _target(type(value)), **describe(arguments)}


def weights_in(node: Any) -> Iterator[str]:
    """Every source of weights that a description names."""
    if isinstance(node, Mapping):
        for name, value in node.items():
            yield from [value] if name == "weights" and value else weights_in(value)


def with_weights(node: Any, change: Callable[[str], str]) -> Any:
    if not isinstance(node, Mapping):
        return node
    return {k: change(v) if k == "weights" and v else with_weights(v, change) for k, v in node.items()}


def differences(old: Any, new: Any, key: str) -> Iterator[str]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in old:  # a setting that an older release did not write has had its default all along
            yield from differences(old[name], new.get(name), joined(key, name))
    elif old != new:
        shown = ["set" if isinstance(value, Mapping) else "null" if value is None else value for value in (old, new)]
        yield f"{key} was {shown[0]} and is now {shown[1]}"
