"""Recording what a run's data consisted of, and describing how it has changed since."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

MOST_NAMED = 5


class Line(NamedTuple):
    """The record of one clip or prompt. Only `content` and `caption` identify it, so it may be moved or renamed."""

    name: str
    content: str
    caption: str

    @classmethod
    def of(cls, name: str, content: object, caption: str = "") -> "Line":
        return cls(name, digest(content)[:16], digest(caption)[:8])


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def packed(lines: Iterable[Line]) -> str:
    """Serialise to one string, which a checkpoint stores faster than a million lists."""
    return json.dumps(list(lines), separators=(",", ":"))


def named(names: Sequence[str]) -> str:
    return ", ".join(names[:MOST_NAMED]) + ", ..." * (len(names) > MOST_NAMED)


def _paired(lines: list[Line], others: list[Line], part: slice) -> tuple[list[Line], list[Line]]:
    """Split `lines` into those that match one of `others` in the fields `part`, and the rest."""
    spare, sides = Counter(other[part] for other in others), (list[Line](), list[Line]())
    for line in lines:
        spare[line[part]] -= 1
        sides[spare[line[part]] < 0].append(line)
    return sides


def differences(before: str, now: str) -> str:
    """Describe how two packed lists differ, as in `2 added (a.mp4, b.mp4)`."""
    old, new = ([Line(*line) for line in json.loads(each)] for each in (before, now))
    found = {}
    for kind, part in (("same", slice(1, 3)), ("with another caption", slice(1, 2)), ("replaced", slice(1))):
        (found[kind], new), (_, old) = _paired(new, old, part), _paired(old, new, part)
    found |= {"same": [], "added": new, "removed": old}
    return "; ".join(
        f"{len(lines)} {kind} ({named([line.name for line in lines])})" for kind, lines in found.items() if lines
    )
