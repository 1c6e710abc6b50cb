"""A run's split of its clips. What it held out at its start stays held out, and nothing else becomes so."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_video.core.errors import UserError
from lightning_video.datasets.changes import named
from lightning_video.datasets.clips import ClipData, Item, Span, Splits, digest_of
from lightning_video.datasets.file_clip import FileClip
from lightning_video.datasets.held_out import barred_by, chosen, hold_out, left_to_train, meets, spans_of

MOST_TRIED = 100_000  # clips in all, of the sets that are tried as those that a run began with

log = logging.getLogger(__name__)


class Recalled(NamedTuple):
    """A held-out clip as the run knew it."""

    name: str
    caption: str
    key: str

    def chunks(self, frames: int) -> Iterator[Tensor]:
        raise UserError("it is held out, and its file is gone; put that back")


def _name(item: Item) -> str:
    return item.clip.short_name if isinstance(item.clip, FileClip) else item.clip.name


def _record(item: Item) -> dict[str, Any]:
    where = {"chunks": [item.chunks.start, item.chunks.stop], "frames": [list(span) for span in barred_by(item)]}
    return {"name": _name(item), "key": item.clip.key, "caption": item.clip.caption, **where, "scored": True}


def _plain(items: list[Item]) -> list[Item]:
    """As a checkpoint without a record took them: unmarked, and sharing frames only with their copies."""
    return [item._replace(spans=(), split=None) for item in items]


def _earlier_sets(items: list[Item]) -> Iterator[list[Item]]:
    """All the items, and then those up to each point in their order or in their files' dates, wide gaps first."""
    yield items
    places = {name: place for place, name in enumerate(dict.fromkeys(item.clip.name for item in items))}
    orders = [[places[item.clip.name] for item in items]]
    if files := [item.clip.sample.path.stat() for item in items if isinstance(item.clip, FileClip)]:
        orders += [[file.st_ctime_ns for file in files], [file.st_mtime_ns for file in files]]
    for dates in reversed(orders):
        steps = sorted(set(dates))
        gaps = sorted(((later - date, date) for date, later in itertools.pairwise(steps)), reverse=True)
        for _, last in gaps[: MOST_TRIED // len(items) + 1]:
            yield [item for item, date in zip(items, dates, strict=True) if date <= last]


def _deduced(items: list[Item], share: float, digest: str) -> tuple[list[Item], list[Item]] | None:
    """The clips of a run whose checkpoint has only the digest of what it trained on, and what it held out."""
    for earlier in _earlier_sets(items):
        if digest_of((splits := hold_out(_plain(earlier), share)).training) == digest:
            spans = {item.clip.key: item.spans for item in earlier}
            return earlier, [item._replace(spans=spans[item.clip.key]) for item in splits.validation]
    return None


def unrecorded_changes(items: list[Item], share: float, digest: str) -> str:
    """As much as such a checkpoint can tell."""
    if (found := _deduced(items, share, digest)) is None:
        return "clips or captions differ, and the checkpoint does not say which"
    earlier = {item.clip.name for item in found[0]}
    added = list(dict.fromkeys(_name(item) for item in items if item.clip.name not in earlier))
    return f"{len(added)} added ({named(added)})" * bool(added)


def _found(data: ClipData, record: dict[str, Any], item: Item | None) -> Item | None:
    """With the caption that it had. A clip that is gone is still scored while the cache has it."""
    chunks, clip = range(*record["chunks"]), Recalled(record["name"], record["caption"], record["key"])
    if item is None:
        return None if (entry := data.recalled(clip)) is None else Item(clip, entry, chunks)
    return item._replace(clip=item.clip.captioned(clip.caption), chunks=chunks)  # type: ignore[attr-defined]


def _held_out(data: ClipData, items: list[Item], share: float, test: Sequence[Span]) -> list[Item]:
    """Also sets the data's record of them. Only a clip that is marked for validation may have frames of `test`."""
    past, data.comparable, is_test = data.past, True, meets(test)

    def is_allowed(item: Item | None, spans: Sequence[Span]) -> bool:
        return (item is not None and item.split == "validation") or not is_test(spans)

    def scored(record: dict[str, Any], item: Item | None) -> Item | None:
        return _found(data, record, item) if is_allowed(item, [Span(*span) for span in record["frames"]]) else None

    if past is None or "held_out" not in past:
        deduced = None if past is None else _deduced(items, share, past.get("clips", ""))
        validation = deduced[1] if deduced else chosen([i for i in items if is_allowed(i, spans_of(i))], share)
        data.comparable = past is None or deduced is not None
        if validation and not data.comparable:
            log.warning("The checkpoint does not say what was held out, so the run may have seen what is held out now.")
        data.held_out = [_record(item) for item in validation]
        return validation
    full = {item.clip.key: item for item in reversed(items) if item.target is None}
    found = [(record, scored(record, full.get(record["key"]))) for record in past["held_out"]]
    data.held_out = [record | {"scored": item is not None} for record, item in found]
    data.comparable = data.held_out == past["held_out"]
    if gone := [record["name"] for record, item in found if item is None]:
        log.warning("%d held-out samples are gone or marked test, and cannot be scored: %s", len(gone), named(gone))
    return [item for _, item in found if item is not None]


def run_split(data: ClipData, items: list[Item], share: float, test: Sequence[Span] = ()) -> Splits:
    """`test` has the frames that are marked test."""
    validation = _held_out(data, items, share, test)
    barred = [*test, *(Span(*span) for record in data.held_out for span in record["frames"])]
    barred += [span for item in items if item.split == "validation" for span in barred_by(item)]
    training = left_to_train(items, barred, data.needs.history)
    if data.past is not None and (digest := data.past.get("clips")) != digest_of(training):
        as_before = left_to_train(_plain(items), (s for item in _plain(validation) for s in barred_by(item)), True)
        has_test = meets(test)(span for item in items for span in item.spans)
        if digest == digest_of(as_before) and not data.uses_ends and not has_test:
            log.warning("This run trains on frames that it also holds out, as it always has. A new run would not.")
            return Splits(as_before, validation)
    if not training:
        raise UserError("data: every clip is held out, or shares frames with one that is; mark some clips as train")
    kept = {(item.clip.key, chunk) for item in training + validation for chunk in item.chunks}
    full = [item for item in items if item.target is None]
    if lost := [item.clip.name for item in full for chunk in item.chunks if (item.clip.key, chunk) not in kept]:
        log.info(
            "%d more chunks are kept out of training, since they or their history have held-out or test frames: %s",
            *(len(lost), named(list(dict.fromkeys(lost)))),
        )
    return Splits(training, validation)
