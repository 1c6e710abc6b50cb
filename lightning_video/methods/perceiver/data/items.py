"""The examples of a task, whose pictures are read lazily."""

import math
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class Visual(Protocol):
    def span(self) -> tuple[int, float]:
        """The number of frames, and their rate."""

    def frames(self, numbers: Sequence[int], side: int) -> Tensor:
        """These frames as `[3, T, H, W]` in [-1, 1], resized so that the short side is `side`."""


class Item(NamedTuple):
    visual: Visual | None
    texts: tuple[str, ...] = ()  # its captions, its lines, or the texts of a template
    scores: Mapping[int, float] = {}  # the score of each correct target, by index


class Items(NamedTuple):
    training: Sequence[Item]
    validation: Sequence[Item]
    targets: Sequence[Sequence[str]] = ()  # the synonyms of each class or answer
    zoom: tuple[float, float] = (1.0, 1.0)  # in training, the short side as a multiple of the encoder's size
    flip: bool = False


def fraction_of(items: Sequence[Item], fraction: float, by_class: bool) -> list[Item]:
    """Subsample floor(fraction * n) items, or that plus one of each class. The choice does not depend on the seed."""
    groups = defaultdict(list)
    for item in items:
        groups[tuple(item.scores) if by_class else ()].append(item)
    counts = [min(math.floor(fraction * len(group) + 1e-9) + by_class, len(group)) for group in groups.values()]
    return [
        item for group, n in zip(groups.values(), counts, strict=True) for item in random.Random(0).sample(group, n)
    ]
