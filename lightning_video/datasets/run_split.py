"""Keeping a run's validation split fixed: what it held out at its start stays held out, and nothing is added."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Field
from torch import Tensor

from lightning_video.core.errors import UserError
from lightning_video.datasets.changes import named
from lightning_video.datasets.clips import TRAINING_SET_LOSS, ClipData, Item, Span, Splits, digest_of
from lightning_video.datasets.file_clip import FileClip
from lightning_video.datasets.held_out import barred_by, chosen, hold_out, left_to_train, meets, spans_of

MAX_TRIED = 100_000  # bounds the clips, summed over candidate sets, that `_deduce_split` tries
USUAL_SHARE = 0.1
SMALL_SET = 20  # with fewer clips than this, none is held out by default
MOST_SEEN = 8  # clips of such a set that are scored

Share = Annotated[float, Field(ge=0, le=0.5)]

log = logging.getLogger(__name__)


class RecordedClip(NamedTuple):
    """A held-out clip, as the checkpoint recorded it."""

    name: str
    caption: str
    key: str

    def chunks(self, frames: int) -> Iterator[Tensor]:
        raise UserError("it is held out, and its file is gone; put that back")


def _name(item: Item) -> str:
    return item.clip.short_name if isinstance(item.clip, FileClip) else item.clip.name


def _mask(item: Item) -> dict[str, str]:
    return {"mask": item.clip.mask.content} if isinstance(item.clip, FileClip) and item.clip.mask else {}


def _record(item: Item) -> dict[str, Any]:
    where = {"chunks": [item.chunks.start, item.chunks.stop], "frames": [list(span) for span in barred_by(item)]}
    return {"name": _name(item), "key": item.clip.key, "caption": item.clip.caption, **where, "scored": True} | _mask(
        item
    )


def _of_small_set(data: ClipData, items: list[Item]) -> list[Item]:
    """The chunks to score if the set is to be trained on whole, and otherwise none."""
    if not data.needs.takes_small_sets_whole or data.must_hold_out or any(i.split == "validation" for i in items):
        return []
    clips: dict[Any, Item] = {}  # a clip counts once, at however many sizes and lengths it is used
    for item in (item for item in items if item.target is None):
        part = (item.clip.sample.cut, item.clip.sample.crop) if isinstance(item.clip, FileClip) else ()
        clips.setdefault((spans_of(item)[0].file, part), item._replace(chunks=range(1)))
    found = list(clips.values()) if len(clips) < SMALL_SET else []
    count = min(len(found), MOST_SEEN)
    return [found[number * len(found) // count] for number in range(count)]


def _legacy(items: list[Item]) -> list[Item]:
    """The items as older checkpoints saw them: without splits, and overlapping only their own copies."""
    return [item._replace(spans=(), split=None) for item in items]


def _candidate_sets(items: list[Item]) -> Iterator[list[Item]]:
    """Yield guesses at the run's original items: all, then each prefix by file date or order, widest gaps first."""
    yield items
    places = {name: place for place, name in enumerate(dict.fromkeys(item.clip.name for item in items))}
    orders = [[places[item.clip.name] for item in items]]
    if files := [item.clip.sample.path.stat() for item in items if isinstance(item.clip, FileClip)]:
        orders += [[file.st_ctime_ns for file in files], [file.st_mtime_ns for file in files]]
    for dates in reversed(orders):
        steps = sorted(set(dates))
        gaps = sorted(((later - date, date) for date, later in itertools.pairwise(steps)), reverse=True)
        for _, last in gaps[: MAX_TRIED // len(items) + 1]:
            yield [item for item, date in zip(items, dates, strict=True) if date <= last]


def _deduce_split(items: list[Item], share: float, digest: str) -> tuple[list[Item], list[Item]] | None:
    """Recover a run's original and held-out clips, if its checkpoint has only a digest of the training set."""
    for earlier in _candidate_sets(items):
        if digest_of((splits := hold_out(_legacy(earlier), share)).training) == digest:
            spans = {item.clip.key: item.spans for item in earlier}
            return earlier, [item._replace(spans=spans[item.clip.key]) for item in splits.validation]
    return None


def unrecorded_changes(items: list[Item], share: float | None, digest: str) -> str:
    """Describe the changes to the data, as far as a checkpoint with only a digest can tell."""
    if (found := _deduce_split(items, USUAL_SHARE if share is None else share, digest)) is None:
        return "clips or captions differ, and the checkpoint does not say which"
    earlier = {item.clip.name for item in found[0]}
    added = list(dict.fromkeys(_name(item) for item in items if item.clip.name not in earlier))
    return f"{len(added)} added ({named(added)})" * bool(added)


def _restore(data: ClipData, record: dict[str, Any], item: Item | None) -> Item | None:
    """Restore a held-out item with its recorded caption. A deleted clip is still scored while the cache has it."""
    chunks, clip = range(*record["chunks"]), RecordedClip(record["name"], record["caption"], record["key"])
    if item is None:
        return None if "mask" in record or (entry := data.recalled(clip)) is None else Item(clip, entry, chunks)
    return item._replace(clip=item.clip.captioned(clip.caption), chunks=chunks)  # type: ignore[attr-defined]


def _as_it_is(record: dict[str, Any], item: Item | None) -> dict[str, Any]:
    if item is None:
        return record | {"scored": False}
    return {name: value for name, value in record.items() if name != "mask"} | {"scored": True} | _mask(item)


def _held_out(data: ClipData, items: list[Item], share: float | None, test: Sequence[Span]) -> list[Item]:
    """Choose or restore the held-out items, and record them in `data`. Only marked ones may overlap `test`."""
    past, data.comparable, is_test = data.past, True, meets(test)

    def is_allowed(item: Item | None, spans: Sequence[Span]) -> bool:
        return (item is not None and item.split == "validation") or not is_test(spans)

    def scored(record: dict[str, Any], item: Item | None) -> Item | None:
        return _restore(data, record, item) if is_allowed(item, [Span(*span) for span in record["frames"]]) else None

    if (
        past is None
        and share is None
        and (seen := _of_small_set(data, [i for i in items if is_allowed(i, spans_of(i))]))
    ):
        log.info(
            "There are fewer than %d clips, so all are trained on, and val/%s cannot show overfitting. "
            "data.validation=%g would hold some out.",
            *(SMALL_SET, TRAINING_SET_LOSS, USUAL_SHARE),
        )
        data.held_out = [_record(item) | {"frames": [], "trained": True} for item in seen]
        return seen
    if past is None or "held_out" not in past:
        share = USUAL_SHARE if share is None else share
        deduced = None if past is None else _deduce_split(items, share, past.get("clips", ""))
        validation = deduced[1] if deduced else chosen([i for i in items if is_allowed(i, spans_of(i))], share)
        data.comparable = past is None or deduced is not None
        if validation and not data.comparable:
            log.warning("The checkpoint does not say what was held out, so the run may have seen what is held out now.")
        data.held_out = [_record(item) for item in validation]
        return validation
    full = {item.clip.key: item for item in reversed(items) if item.target is None}
    found = [(record, scored(record, full.get(record["key"]))) for record in past["held_out"]]
    data.held_out = [_as_it_is(record, item) for record, item in found]
    data.comparable = data.held_out == past["held_out"]
    if gone := [record["name"] for record, item in found if item is None]:
        log.warning("%d held-out samples are gone or marked test, and cannot be scored: %s", len(gone), named(gone))
    return [item for _, item in found if item is not None]


def run_split(data: ClipData, items: list[Item], share: float | None, test: Sequence[Span] = ()) -> Splits:
    """Split `items` for this run. `test` has the frames that are marked as the test split."""
    validation = _held_out(data, items, share, test)
    barred = [*test, *(Span(*span) for record in data.held_out for span in record["frames"])]
    barred += [span for item in items if item.split == "validation" for span in barred_by(item)]
    training = left_to_train(items, barred, data.needs.history)
    if data.past is not None and (digest := data.past.get("clips")) != digest_of(training):
        as_before = left_to_train(_legacy(items), (s for item in _legacy(validation) for s in barred_by(item)), True)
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
