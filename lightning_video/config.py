"""Objects to and from plain mappings whose `_target_` names a class by its public path."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lightning_video.core.building import TARGET, build, check_keys, with_weights
from lightning_video.core.option import joined
from lightning_video.engine.description import describe

__all__ = ["TARGET", "build", "changes", "check_keys", "describe", "differences", "weights_in", "with_weights"]


def weights_in(node: Any, key: str = "") -> dict[str, str]:
    """Every source of weights that a description names, by dotted key."""
    if isinstance(node, Mapping):
        return {k: v for name, value in node.items() for k, v in weights_in(value, joined(key, name)).items()}
    if key.rpartition(".")[2] != "weights":
        return {}
    listed = {joined(key, n): each for n, each in enumerate(node)} if isinstance(node, list) else {key: node}
    return {name: source for name, source in listed.items() if isinstance(source, str)}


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
