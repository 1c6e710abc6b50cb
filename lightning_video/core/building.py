"""Objects from plain mappings whose `_target_` names a class by its public path."""

import dataclasses
import functools
import importlib
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

from lightning_video.core.errors import UserError, about, suggestion
from lightning_video.core.option import explained, joined

TARGET = "_target_"
UNRECORDED = "_unrecorded_"  # marks a target that was built in Python and did not keep its arguments
PARTIAL = "_partial_"  # the target is a function to be called later
PUBLIC = [f"lightning_video.{name}" for name in ("options", "regimes", "data", "engine")]
_HOOKS = [f"trainer.{name}" for name in ("callbacks", "plugins", "profiler", "model_registry")]


def _untrusted(key: str, cause: str) -> UserError:
    return UserError(f"{key}: {cause}; if you trust this run, pass trust=true")


def check_trusted(node: Any, key: str) -> None:
    """Refuse a stored config that would run any code but this package's public classes."""
    if key in _HOOKS and node:
        raise _untrusted(key, "a run records no such setting, and this one would hand training to other code")
    if isinstance(node, list | tuple):
        node = dict(enumerate(node))
    if not isinstance(node, Mapping):
        return
    if TARGET in node:
        target, own = node[TARGET], joined(key, TARGET)
        if str(target).rpartition(".")[0] not in PUBLIC:
            raise _untrusted(own, f"'{target}' is code from outside lightning_video")
        with about(own):
            kind = _locate(target)
        if node.get(PARTIAL) or not isinstance(kind, type):
            raise _untrusted(own, f"'{target}' is named as a function to call")
    for name, value in node.items():
        check_trusted(value, joined(key, name))


def _locate(target: str) -> Any:
    module, _, name = str(target).rpartition(".")
    if module in PUBLIC and name not in (known := importlib.import_module(module).__all__):
        raise UserError(f"{module} has no '{name}'; {suggestion(name, known)}")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"'{target}' cannot be imported ({error}); correct the name, or define it in a module on the Python path"
        ) from error


def _option_class(annotation: Any) -> Any:
    """Return the first option class that an annotation admits, so that a mapping need not name it."""
    kinds = (annotation, *typing.get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and dataclasses.is_dataclass(kind)), None)


def _member_class(annotation: Any) -> Any:
    """Return the option class of a `dict` annotation's values."""
    return _option_class(typing.get_args(annotation)[1]) if typing.get_origin(annotation) is dict else None


def _item_classes(annotation: Any, in_tuple: bool = False) -> set[Any]:
    """Return the option classes that the items of an annotation's tuples may have."""
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return {annotation} if in_tuple else set()
    in_tuple |= typing.get_origin(annotation) is tuple
    return {kind for each in typing.get_args(annotation) for kind in _item_classes(each, in_tuple)}


def check_keys(names: Mapping[str, Any], call: Callable[..., Any], key: str) -> None:
    """Refuse, by dotted key, names that `call` does not take and required ones that are missing."""
    parameters = inspect.signature(call).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for name in names:
        if name not in parameters and not takes_any:
            raise UserError(f"{joined(key, name)} is not a setting; {suggestion(str(name), parameters)}")


def build(node: Any, key: str, *, trust: bool, kind: Any = None) -> Any:
    """Instantiate `node`. `key` is its dotted name, for errors, and `kind` its class if it has no `_target_`."""
    if not trust:
        check_trusted(node, key)
    if isinstance(node, list):
        return [build(value, joined(key, index), trust=True) for index, value in enumerate(node)]
    if not isinstance(node, Mapping):
        return node
    if TARGET not in node and kind is None:
        return {name: build(value, joined(key, name), trust=True) for name, value in node.items()}
    if node.get(UNRECORDED):
        raise UserError(
            f"{key}: the settings of {node[TARGET]} were not recorded; pass the regime again, as in "
            "lv.fit(regime, resume=...), and mark that class @o.option or its constructor @o.described"
        )
    if TARGET in node:
        with about(joined(key, TARGET)):
            kind = _locate(node[TARGET])
    given = {name: value for name, value in node.items() if name not in (TARGET, PARTIAL)}
    check_keys(given, kind, key)
    hints = {name: p.annotation for name, p in inspect.signature(kind).parameters.items()}
    arguments: dict[str, Any] = {}
    for name, value in given.items():
        own, hint = joined(key, name), hints.get(name)
        if isinstance(value, Mapping) and (member := _member_class(hint)):
            arguments[name] = {k: build(v, joined(own, k), trust=True, kind=member) for k, v in value.items()}
        elif isinstance(value, list) and len(items := _item_classes(hint)) == 1:
            arguments[name] = [
                build(v, joined(own, n), trust=True, kind=next(iter(items))) for n, v in enumerate(value)
            ]
        else:
            arguments[name] = build(value, own, trust=True, kind=_option_class(hint))
    if node.get(PARTIAL):
        return functools.partial(kind, **arguments) if arguments else kind
    with explained(key, given), about(key):
        built = kind(**arguments)
    # Other classes do not keep their arguments. A logger's are left out on purpose, as they may hold a key.
    keeps = dataclasses.is_dataclass(built) or hasattr(built, "arguments")
    if not keeps and hasattr(built, "__dict__") and not key.startswith(("logger", "trainer")):
        built.arguments = arguments
    return built


def with_weights(node: Any, change: Callable[[str], str]) -> Any:
    if not isinstance(node, Mapping):
        return node

    def changed(source: Any) -> Any:
        if isinstance(source, list):  # a LoRA's files
            return list(map(changed, source))
        return change(source) if isinstance(source, str) else with_weights(source, change)

    return {k: changed(v) if k == "weights" else with_weights(v, change) for k, v in node.items()}
