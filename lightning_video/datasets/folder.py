"""Your own footage: folders of captioned clips, stills and frames, or manifests that list them."""

import logging
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, cast

import torch
from pydantic import Field

from lightning_video.core.batches import ClipFormat, DataSpec
from lightning_video.core.errors import UserError, about
from lightning_video.core.option import Count, Location, Whole, described
from lightning_video.core.run_dir import RunDir
from lightning_video.datasets.buckets import (
    Shape,
    Size,
    chunk_starts,
    chunking,
    ladder,
    length_bucket,
    nearest,
    window_starts,
)
from lightning_video.datasets.cache import Clip, Entry
from lightning_video.datasets.changes import Line, named
from lightning_video.datasets.clips import ClipData, Item, Span, Splits
from lightning_video.datasets.file_clip import FileClip, printable, short_name_of
from lightning_video.datasets.learner import Learner
from lightning_video.datasets.listing import Sample, Scan, Skipped, Withheld
from lightning_video.datasets.mask_clip import mask_of
from lightning_video.datasets.ranks import Ranks, progress
from lightning_video.datasets.run_split import Share, run_split, unrecorded_changes
from lightning_video.datasets.sources import FolderSource, Sizes, Sources, is_picture, shares_of, sources_of
from lightning_video.datasets.survey import content_of, cropped_size, part_of, probe, recalled, stamp
from lightning_video.media import limits
from lightning_video.media.video_in import DEFAULT_FPS, frame_rate, lazy_frames, resampled

GLANCED = 16  # clips of each source that `check` looks at
MOST_SHOWN = 100  # skipped files that are named in the log
NEARLY_WHOLE = 0.9  # a short clip that keeps this share of its frames needs no second chunk to reach its end
MOST_READERS = 8  # files that are decoded at once

log = logging.getLogger(__name__)


class Seen(NamedTuple):
    """A clip's own size and rate."""

    source: int
    height: int
    width: int
    fps: float | None
    is_still: bool


def lines_of(samples: Iterable[Sample], content: Callable[[Path], str], source: int = 0) -> Iterator[Line]:
    for sample in samples:
        frames: tuple[Any, ...] = source, content(sample.path), sample.cut, sample.crop, sample.split
        frames += (content(sample.mask),) if sample.mask else ()
        yield Line.of(short_name_of(sample), frames, sample.caption)


def nothing_usable(key: str, path: Path, skipped: list[Skipped]) -> UserError:
    reasons = "".join(f"\n  {printable(item.path)}: {printable(item.reason)}" for item in skipped[:10])
    reasons += f"\n  and {len(skipped) - 10} more" * (len(skipped) > 10)
    fix = "" if skipped else "; add videos, each with its caption in a .txt file"
    return UserError(f"{key}: no clip can be used in '{printable(path)}'{fix}{reasons}")


class VideoFolder(ClipData):
    """Clips are brought to one frame rate and to the nearest of a few sizes, and encoded on first use.

    Args:
        path: A folder, in which `clip.mp4` has its caption in `clip.txt`, or a manifest.
        sources: In place of `path`, several by name, each a mapping with a `path` and any of `weight`, `repeats`,
            `size`, `lengths`, `shortest`, `stride`, `windows`, `only`, `caption_suffix`, `prefix` and `mask_path`.
        size: A side, for sizes of about that square's area; or one (height, width); or a list of those.
        fps: The rate to train at. By default, the median rate of the clips that the run began with.
        reductions: Each clip is also trained with its target's sides divided by each of these, and full-size history.
        lengths: Use no more of a clip than the largest of these numbers of frames that it has.
        validation: The share of chunks that is held out, unless a manifest marks clips for validation. By default
            0.1, but a fine-tune on fewer than 20 clips trains on them all.
    """

    @described
    def __init__(
        self,
        path: Location | None = None,
        *,
        sources: Sources | None = None,
        size: Sizes = 64,
        fps: Annotated[float, Field(gt=0, le=1000)] | None = None,
        reductions: tuple[Annotated[int, Field(ge=2)], ...] = (),
        lengths: tuple[Count, ...] = (),
        validation: Share | None = None,
        batch_size: Count = 8,
        validation_batch_size: Count = 8,
        workers: Whole = 0,
        cache: Location | None = None,
    ) -> None:
        super().__init__(batch_size, validation_batch_size, workers, cache)
        found = sources_of(path, sources, FolderSource)
        self.keys, self.sources = list(found), list(found.values())
        self.weights, self.repeats = shares_of(self.sources)
        self.reductions, self.lengths = reductions, lengths
        self.size, self.fps, self.validation = size, fps, validation
        self._found_rate: float | None = None
        self.clips: list[FileClip] = []  # these three are filled by `survey`
        self.skipped: list[Skipped] = []
        self.notes: list[str] = []

    @cached_property
    def _listed(self) -> list[Scan]:
        found = []
        for key, source in zip(self.keys, self.sources, strict=True):
            with about(key):
                found.append(source.listed())
        return found

    def _withheld(self) -> list[Sample]:
        return [item.sample for found in self._listed for item in found.skipped if isinstance(item, Withheld)]

    def _glance(self, source: int, sample: Sample) -> Seen:
        if (facts := recalled(sample.path, self.cache)) is not None:
            part = part_of(sample, facts)
            return Seen(source, part.height, part.width, part.fps, len(part.times) == 1)
        size = next(frames := lazy_frames(sample.path, lambda note: None)).size
        is_still = is_picture(sample.path) and next(frames, None) is None
        return Seen(source, *cropped_size(sample, *size), None if is_still else frame_rate(sample.path), is_still)

    @cached_property
    def _glanced(self) -> list[Seen]:
        """The sizes and rates of a few clips, spread over each source, from their first frames."""
        seen: list[Seen] = []
        for source, (key, (samples, skipped)) in enumerate(zip(self.keys, self._listed, strict=True)):
            step, failed, before = max(len(samples) // GLANCED, 1), [], len(seen)
            for sample in (sample for first in range(step) for sample in samples[first::step]):
                try:
                    seen.append(self._glance(source, sample))
                except (UserError, OSError) as error:
                    failed.append(Skipped(sample.path, str(error)))
                if len(seen) == before + GLANCED:
                    break
            if len(seen) == before:
                raise nothing_usable(key, Path(self.sources[source].path), skipped + failed)
        return seen

    def _choices(self, source: int) -> list[Size]:
        if isinstance(size := self.sources[source].size or self.size, int):
            return ladder(size, self.unit)
        return size if isinstance(size, list) else [size]

    def _lengths(self, source: int) -> tuple[int, ...]:
        return self.lengths if (own := self.sources[source].lengths) is None else own

    def _rate(self, rates: Iterable[float | None]) -> float:
        return self.fps or statistics.median_low([round(rate, 3) for rate in rates if rate] or [DEFAULT_FPS])

    def _seen(self) -> list[Seen]:
        return [Seen(c.source, *c.format[:2], c.own_fps, c.length == 1) for c in self.clips] or self._glanced

    def sizes(self) -> list[Size]:
        """List the sizes by their share of the steps. Where sources have their own, those of clips come first."""
        seen, has_own = Counter(self._seen()), any(source.size for source in self.sources)
        looked_at, used = Counter(each.source for each in seen.elements()), Counter(c.source for c in self.clips)
        shares = {size: [0.0, 0.0] for source in looked_at for size in self._choices(source)}
        for (source, height, width, _, is_still), count in seen.items():
            items = used[source] or len(self._listed[source].samples)
            share = self.repeats[source] * items if self.repeats else self.weights[source]
            is_last = has_own and (is_still or self._lengths(source) == (1,))
            shares[nearest(self._choices(source), height, width)][is_last] += share * count / looked_at[source]
        return sorted((size for size in shares if any(shares[size])), key=shares.__getitem__, reverse=True)

    def shapes(self, needs: DataSpec) -> list[Shape]:
        """List each source's sizes at the longest length that it allows, without reading all its clips."""
        found = []
        for source, (samples, _) in enumerate(self._listed):
            seen, choices = [each for each in self._glanced if each.source == source], self._choices(source)
            are_stills = all(each.is_still for each in seen) and all(is_picture(each.path) for each in samples)
            most = 1 if are_stills else max(self._lengths(source), default=needs.frames)
            frames = min(most - (most - 1) % needs.time_stride, needs.frames) if needs.allows_short_clips else None
            sizes = choices if len(samples) > GLANCED else [nearest(choices, *each[1:3]) for each in seen]
            found += [(frames or needs.frames, *size) for size in sizes]
        return found

    def check(self) -> ClipFormat:
        fps = self.fps or (self.past or {}).get("fps") or self._found_rate
        return ClipFormat(*self.sizes()[0], fps or self._rate(seen.fps for seen in self._glanced))

    def _past_in(self, regime: Learner, checkpoint: dict[str, Any], run: RunDir | None) -> dict[str, Any]:
        past = super()._past_in(regime, checkpoint, run)
        if "held_out" not in past and hasattr(regime, "output_rate"):  # then only its log has the rate of the data
            logged = run.log_file.read_bytes() if run and run.log_file.exists() else b""
            rates = re.findall(rb"and skipped \d+, at ([\d.]+) fps", logged)
            past["fps"] = float(rates[-1]) if rates else None
        return past

    @property
    def _trims(self) -> bool:
        """Whether a short clip may lose its last few frames. A resumed run keeps its choice."""
        return self.past is None or bool(self.past.get("trims"))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"trims": self._trims}

    def inventory(self) -> Iterator[Line]:
        content = cache(partial(content_of, cache=self.cache))
        for source, found in enumerate(self._listed):
            yield from lines_of(found.samples, content, source)
        used = {sample.path for found in self._listed for sample in found.samples}
        for sample in (sample for sample in self._withheld() if sample.path in used):
            yield Line.of(short_name_of(sample), (content(sample.path), sample.cut, "test"))

    def changes(self, regime: Learner) -> str | None:
        if self.past is None or "inventory" in self.past:
            return super().changes(regime)

        def unencoded(clips: Sequence[Any]) -> list[Item]:
            shapes = [(clip.chunk_count, clip.length, *clip.format[:2]) for clip in clips]
            return [Item(c, Entry(Path(), s[0], s), range(s[0])) for c, s in zip(clips, shapes, strict=True)]

        self._used = True
        self.settle(regime, Ranks(), regime.check)
        return unrecorded_changes(self._items(unencoded), self.validation, self.past.get("clips", ""))

    def _rates(self, ranks: Ranks) -> list[float | None]:
        """Return the frame rate of each usable sample. This is the pass that decodes each new file."""
        files: dict[Path, list[Sample]] = {sample.path: [] for sample in self._withheld()}
        for sample in (sample for found in self._listed for sample in found.samples):
            files.setdefault(sample.path, []).append(sample)

        def rates(path: Path) -> list[float | None]:
            facts, found = probe(path, self.cache), []
            for sample in files[path]:
                with suppress(UserError):
                    found.append(part_of(sample, facts).fps)
            return found

        for path in ranks.share(list(files), "Reading clips"):
            rates(path)
        with ThreadPoolExecutor(min(torch.get_num_threads(), MOST_READERS)) as pool:
            return [rate for each in progress(pool.map(rates, files), "Reading clips", len(files)) for rate in each]

    def find_rate(self, ranks: Ranks) -> None:
        self._found_rate = self._rate(self._rates(ranks))

    def _clips(self, source: int, sample: Sample, fps: float, needs: DataSpec) -> list[FileClip]:
        """Return the sample as one clip of consecutive chunks, or as a clip for each of its source's windows."""
        state, facts, own = stamp(sample.path), probe(sample.path, self.cache), self.sources[source]
        part = part_of(sample, facts)
        first = sample.cut[0] if sample.cut else 0
        frames: Sequence[int] = range(first, first + len(part.times))  # the file's own, at each tick of the rate
        if part.fps is not None:
            frames = list(resampled(zip(part.times.tolist(), frames, strict=True), fps))
        if len(part.times) > 1 and len(frames) < (own.shortest or 0):
            raise UserError(f"it has {len(frames)} frames at {fps:g} fps, and its source needs at least {own.shortest}")
        usable = length_bucket(len(frames), lengths := self._lengths(source))
        rate = fps if len(part.times) > 1 and lengths != (1,) else None
        count, length = chunking(usable, needs.frames, needs.allows_short_clips, rate, needs.time_stride)
        if length == 1 and needs.pictures and needs.pictures.required:
            raise UserError("it is a still, from which an image-to-video model learns nothing")
        self.notes += map(printable, part.notes)
        clip_format = ClipFormat(*nearest(self._choices(source), part.height, part.width), fps)

        def clip(starts: list[int], count: int, left_out: int) -> FileClip:
            chunks = [frames[start : start + length] for start in starts]
            found = FileClip(
                *(sample, source, facts.content, state, float(part.times[0]), part.fps, clip_format, count, length),
                tail=starts[-1] * (len(starts) > count),
                skip=starts[0],
                left_out=left_out,
                spans=tuple((chunk[0], chunk[-1] + 1) for chunk in chunks),
            )
            return found._replace(mask=mask_of(found, facts, chunks, self.cache)) if needs.takes_masks else found

        if own.stride or own.windows:
            starts = window_starts(len(frames), length, own.stride, own.windows)
            return [clip([start], 1, (len(frames) - start - length) * (start == starts[-1])) for start in starts]
        is_whole = self._trims and length < needs.frames and length >= NEARLY_WHOLE * usable
        starts = chunk_starts(usable, count, length, to_end=self.uses_ends and not (needs.history or is_whole))
        return [clip(starts, count, len(frames) - starts[-1] - length)]

    def survey(self, needs: DataSpec, ranks: Ranks) -> None:
        if self.reductions and (needs.pictures or not needs.allows_short_clips):
            raise UserError("data.reductions is for the history and pyramid experiments; remove it")
        fps, clips = self.check().fps, list[FileClip]()
        self.skipped, self.notes = [], []
        for source, (key, found) in enumerate(zip(self.keys, self._listed, strict=True)):
            skipped, before = list(found.skipped), len(clips)
            for sample in found.samples:
                try:
                    clips += self._clips(source, sample, fps, needs)
                except (UserError, OSError) as error:
                    skipped.append(Skipped(sample.path, str(error)))
            if len(clips) == before:
                raise nothing_usable(key, Path(self.sources[source].path), skipped)
            self.skipped += skipped
        self.clips, self.notes = clips, list(dict.fromkeys(self.notes))
        if (longest := max(clip.length for clip in clips)) < needs.frames and (longest > 1 or needs.history):
            self.notes.append(
                f"No clip has the {needs.frames} frames of a chunk at {fps:g} fps, so the model trains on {longest} at "
                f"most, and yet generates {needs.frames}. Give longer clips, or lower regime.window.chunk."
            )
        if not needs.takes_masks and any(clip.sample.mask for clip in clips):
            self.notes.append("The clips' masks are not used, since this experiment has no loss that they can weight.")
        self._report()
        long = [clip.short_name for clip in clips if len(clip.spans) > 1 and clip.length == needs.frames]
        if long and not needs.history:
            log.info(
                "%d clips are longer than %d frames, so each of their chunks gets the whole caption; "
                "data.lengths=[%d] would use only their starts: %s",
                *(len(long), needs.frames, needs.frames, named(long)),
            )

    def _report(self) -> None:
        for path, reason in self.skipped[:MOST_SHOWN]:
            log.warning("Skipped %s: %s", printable(path), printable(reason))
        if len(self.skipped) > MOST_SHOWN:
            log.warning("Skipped %d more; prepare's report.json lists them all.", len(self.skipped) - MOST_SHOWN)
        for note in self.notes:
            log.warning(note)
        log.info("Kept %d clips and skipped %d, at %g fps:", len(self.clips), len(self.skipped), self.check().fps)
        buckets = Counter((*clip.format[:2], clip.length) for clip in self.clips)
        for (height, width, length), count in buckets.most_common():
            log.info(
                "%7d at %dx%d, %s", count, height, width, f"in chunks of {length} frames" if length > 1 else "still"
            )
        if masked := sum(clip.mask is not None for clip in self.clips):
            log.info("%d of them have a mask.", masked)
        if cut := sorted((clip for clip in self.clips if clip.left_out), key=lambda clip: -clip.left_out):
            lost = sum(clip.left_out for clip in cut)
            used = sum(clip.tail + clip.length if clip.tail else clip.chunk_count * clip.length for clip in self.clips)
            log.info(
                "%d of %d frames are left out, after the last chunks of %d clips: %s",
                *(lost, lost + used, len(cut), named([f"{clip.left_out} of {clip.short_name}" for clip in cut])),
            )

    def _reduced(self, items: list[Item], factor: int, cached: Callable[[Sequence[Clip]], list[Item]]) -> list[Item]:
        full = {}
        for item in items:
            height, width, fps = (clip := cast(FileClip, item.clip)).format
            self.check_smaller(height // factor, width // factor)
            full[clip._replace(format=ClipFormat(height // factor, width // factor, fps), mask=None)] = item
        return [full[cast(FileClip, small.clip)]._replace(target=small.entry) for small in cached(list(full))]

    def _items(self, cached: Callable[[Sequence[Clip]], list[Item]]) -> list[Item]:
        items = []
        for item in cached(self.clips):
            clip = cast(FileClip, item.clip)
            spans = tuple(Span(clip.content, *span) for span in clip.spans)
            items.append(item._replace(source=clip.source, spans=spans, split=clip.sample.split))
        return items + [item for factor in self.reductions for item in self._reduced(items, factor, cached)]

    def split(self, cached: Callable[[Sequence[Clip]], list[Item]]) -> Splits:
        whole = 0, limits.MOST_FRAMES
        test = [Span(probe(each.path, self.cache).content, *(each.cut or whole)) for each in self._withheld()]
        splits = run_split(self, items := self._items(cached), self.validation, test)
        clips = sum(item.target is None for item in items)
        chunks = sum(len(item.chunks) for item in splits.training)
        log.info(
            "%d clips: %d chunks to train on, %d held out.",
            clips,
            chunks,
            len(splits.validation) * (not self.scores_training_set),
        )
        if not splits.validation:
            log.warning("No chunk is held out, so there will be no validation.")
        return splits
