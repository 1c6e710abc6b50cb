"""Choosing which chunks of a user's footage are held out, and which are then left to train on."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from lightning_video.datasets.cache import Joined
from lightning_video.datasets.clips import Item, Span, Splits

MOST_HELD_OUT = 64  # chunks; each costs time at every validation


def spans_of(item: Item) -> Sequence[Span]:
    """The source frames of each chunk. A clip that records none overlaps only its own copies."""
    return item.spans or [Span(item.clip.key, index, index + 1) for index in range(item.entry.length)]


def _whole_chunks(item: Item) -> int:
    """The number of consecutive chunks, without the overlapping one that reaches the clip's end."""
    return (item.entry.head if isinstance(item.entry, Joined) else item.entry).length


def _overlap(one: Span, other: Span) -> bool:
    return one.first < other.end and other.first < one.end


class _Selection:
    """Holds out chunks from the ends of clips. Copies of a clip count as one."""

    def __init__(self, items: list[Item]) -> None:
        self.copies: dict[str, list[Item]] = {}
        for item in sorted(items, key=lambda item: (item.clip.key, item.target is not None)):
            self.copies.setdefault(item.clip.key, []).append(item)
        self.spans = {key: spans_of(same[0])[: _whole_chunks(same[0])] for key, same in self.copies.items()}
        self.kept = {key: len(spans) for key, spans in self.spans.items()}
        self.buckets = {key: {(item.source, item.bucket) for item in same} for key, same in self.copies.items()}
        self.left = Counter(bucket for each in self.buckets.values() for bucket in each)
        self.files: dict[str, list[str]] = defaultdict(list)
        for key, spans in self.spans.items():
            self.files[spans[0].file].append(key)
        self.fixed = {key for key, same in self.copies.items() if any(item.split == "train" for item in same)}
        self.taken: list[Item] = []
        self.bounds, self.near = functools.cache(self._bounds), functools.cache(self._near)

    def _bounds(self, file: str) -> np.ndarray:
        return np.array([(self.spans[key][0].first, self.spans[key][-1].end) for key in self.files[file]]).T

    def _near(self, span: Span) -> list[str]:
        first, end = self.bounds(span.file)
        return [self.files[span.file][index] for index in np.flatnonzero((first < span.end) & (span.first < end))]

    def take(self, key: str) -> None:
        """Hold out a clip's last chunk, unless that would cut another clip in its middle or empty a bucket."""
        if not self.kept[key]:
            return
        span, kept = self.spans[key][index := self.kept[key] - 1], {}
        for other in self.near(span):
            own = self.spans[other][: self.kept[other]]
            if met := [number for number, each in enumerate(own) if _overlap(each, span)]:
                if met[-1] < len(own) - 1 or other in self.fixed:
                    return
                kept[other] = met[0]
        lost = Counter(bucket for other, count in kept.items() if not count for bucket in self.buckets[other])
        if all(self.left[bucket] > count for bucket, count in lost.items()):
            self.left.subtract(lost)
            self.kept |= kept
            self.taken.append(self.copies[key][0]._replace(chunks=range(index, index + 1)))


def chosen(items: list[Item], share: float) -> list[Item]:
    """The clips that are marked for validation; or else the last chunks of clips, one from each in turn.

    If that gives too few, clips of one chunk are held out whole, but never the last of a bucket.
    """
    if marked := [item for item in items if item.split == "validation" and item.target is None]:
        return [item._replace(chunks=range(_whole_chunks(item))) for item in marked]
    selection = _Selection(items)
    chunks = sum(count for key, count in selection.kept.items() if key not in selection.fixed)
    wanted = min(max(round(share * chunks), 1), MOST_HELD_OUT) if share else 0

    def take_from(keys: list[str]) -> bool:
        before = len(selection.taken)
        for key in itertools.takewhile(lambda _: len(selection.taken) < wanted, keys):
            selection.take(key)
        return len(selection.taken) > before

    while take_from([key for key, count in selection.kept.items() if count > 1]):
        pass
    take_from([key for key, spans in selection.spans.items() if len(spans) == 1])
    return selection.taken


def barred_by(item: Item) -> Sequence[Span]:
    """The frames that training may not see, if this item is held out."""
    return spans_of(item)[slice(None) if item.split == "validation" else slice(item.chunks.start, item.chunks.stop)]


def meets(barred: Iterable[Span]) -> Callable[[Iterable[Span]], bool]:
    """Return a function that tests whether any of some spans overlaps these."""
    files: dict[str, set[Span]] = defaultdict(set)
    for span in barred:
        files[span.file].add(span)
    return lambda spans: any(_overlap(span, other) for span in spans for other in files.get(span.file, ()))


def left_to_train(items: list[Item], barred: Iterable[Span], history: bool) -> list[Item]:
    """The runs of chunks without a barred frame. With history, a run stops there, since later chunks would see it."""
    is_barred, training = meets(barred), []
    for item in items:
        free = [not is_barred([span]) for span in spans_of(item)]
        for is_free, run in itertools.groupby(range(len(free)), free.__getitem__):
            if is_free:
                chunks = list(run)
                training.append(item._replace(chunks=range(chunks[0], chunks[-1] + 1)))
            elif history:
                break
    return training


def hold_out(items: list[Item], share: float, history: bool = True) -> Splits:
    validation = chosen(items, share)
    return Splits(left_to_train(items, (span for item in validation for span in barred_by(item)), history), validation)
