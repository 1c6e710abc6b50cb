"""The memory estimate runs a regime's step without weights. Here is what other code must know of it."""

import random
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

T = TypeVar("T")


class Extremes:
    """In place of `Draws.shared`: every chance, and every pick, falls at one end of its range."""

    def __init__(self) -> None:
        self.high: dict[str, bool] = {}  # by kind of choice
        self.asked: set[str] = set()

    def _is_high(self, kind: str) -> bool:
        self.asked.add(kind)
        return self.high.get(kind, False)

    def random(self) -> float:
        return 1 - 1e-9 if self._is_high("chance") else 0.0

    def betavariate(self, alpha: float, beta: float) -> float:
        return self.random()

    def choice(self, among: Sequence[T]) -> T:
        return among[-1 if self._is_high("pick") else 0]

    def randrange(self, *ends: int) -> int:
        return self.choice(range(*ends))

    def randint(self, low: int, high: int) -> int:
        return self.randrange(low, high + 1)

    def __getattr__(self, name: str) -> Any:
        return getattr(random.Random(0), name)


class Estimate(NamedTuple):
    choices: Any  # the `Extremes` that `Draws.shared` is
    weights: Callable[[Mapping[str, Any]], dict[str, Callable[[], Tensor]]]  # a config -> readers of fake tensors
    fake: Callable[[Tensor], Tensor]  # a fake weight like this tensor


ESTIMATE: ContextVar[Estimate | None] = ContextVar("estimate", default=None)
