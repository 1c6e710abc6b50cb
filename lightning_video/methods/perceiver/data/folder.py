"""Retrieval and captioning on a folder of captioned clips."""

import functools
import logging
import statistics
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field

from lightning_video.core.batches import ClipFormat
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, Whole, described
from lightning_video.datasets.cache import Cache
from lightning_video.datasets.changes import Line
from lightning_video.datasets.file_clip import printable, short_name_of
from lightning_video.datasets.folder import MOST_SHOWN, Share, lines_of, nothing_usable
from lightning_video.datasets.held_files import SplitRow, Traces, frames_of, left_to_train, marked
from lightning_video.datasets.learner import Learner
from lightning_video.datasets.listing import Sample, Scan, Skipped, listed
from lightning_video.datasets.ranks import Ranks, progress
from lightning_video.datasets.samples import Withheld
from lightning_video.datasets.survey import content_of, part_of, probe
from lightning_video.methods.perceiver.data.items import Item, Items
from lightning_video.methods.perceiver.data.mix import Batches, TaskData
from lightning_video.methods.perceiver.data.order import Mix
from lightning_video.methods.perceiver.data.tasks import Task
from lightning_video.methods.perceiver.data.visuals import OnDisk
from lightning_video.methods.perceiver.views import Frames

log = logging.getLogger(__name__)


def captioned_tasks(video: Frames) -> dict[str, Task]:
    return {
        "retrieval": Task(kind="retrieval", video=video, loss_weight=0.5),
        "caption": Task(kind="caption", video=video),
    }


class TaskFolder(TaskData):
    """The tasks `retrieval` and `caption`. Clips are never mirrored, since a caption may say left or right.

    Args:
        path: A folder, in which `clip.mp4` has its caption in `clip.txt`, or a manifest.
        size: The height and width of a frame, which must be the encoder's. The command resizes the encoder to it.
        frames: Frames in a view; by default as many as the encoder takes.
        fps: The rate at which they are taken.
        validation: The chance that a file is held out, which its content decides, unless rows are marked.
        mix: How a batch gets its task, as in `TaskMix`.
        cache: Where the length of each clip is remembered.
    """

    @described
    def __init__(
        self,
        path: Location | None = None,
        *,
        size: Count | None = None,
        frames: Count | None = None,
        fps: Annotated[float, Field(gt=0, le=30)] = 4.0,
        validation: Share = 0.1,
        mix: Mix = "weighted",
        batch_size: Count = 8,
        validation_batch_size: Count = 8,
        workers: Whole = 0,
        cache: Location | None = None,
    ) -> None:
        super().__init__(mix, batch_size, validation_batch_size, workers)
        if path is None:
            raise UserError("data.path is missing; add data.path=<a folder or a manifest>")
        self.path, self.cache, self.validation = absolute(path), Cache(cache), validation
        self._wanted, self._frames, self._fps = size, frames, fps

    def fit(self, size: int, frames: int) -> None:
        if self._wanted not in (None, size):
            raise UserError(f"data.size={self._wanted}, but the encoder's is {size}; set regime.encoder.size too")
        super().fit(size, frames)
        self._video = Frames(count=self._frames or frames, stride=round(30 / self._fps))
        self.tasks = captioned_tasks(self._video)

    @cached_property
    def _listed(self) -> Scan:
        with about("data.path"):
            return listed(self.path)

    def targets(self) -> dict[str, Sequence[Sequence[str]]]:
        return {}

    def check(self) -> ClipFormat:
        if not self._listed.samples:
            raise nothing_usable("data.path", self.path, self._listed.skipped)
        return super().check()

    def datasets(self, regime: Learner) -> tuple[Batches, Batches]:
        for sample in Ranks.of(regime.trainer.strategy).share(self._listed.samples, "Reading clips"):
            probe(sample.path, self.cache)
        vars(self).pop("items", None)  # they may have been built before the run's held-out files were known
        return super().datasets(regime)

    def inventory(self) -> Iterator[Line]:
        return lines_of(self._listed.samples, functools.cache(lambda path: content_of(path, self.cache)))

    @cached_property
    def _usable(self) -> list[Sample]:
        samples, skipped, usable = self._listed.samples, list(self._listed.skipped), []
        for sample in progress(samples, "Reading clips"):
            try:
                part_of(sample, probe(sample.path, self.cache))
                usable.append(sample)
            except UserError as error:
                skipped.append(Skipped(sample.path, str(error)))
        if not usable:
            raise nothing_usable("data.path", self.path, skipped)
        for item in skipped[:MOST_SHOWN]:
            log.warning("Skipped %s: %s", printable(item.path), printable(item.reason))
        if len(skipped) > MOST_SHOWN:
            log.warning("Skipped %d more.", len(skipped) - MOST_SHOWN)
        return usable

    @cached_property
    def items(self) -> dict[str, Items]:
        """Hold out the marked rows, or else whole files. Rows that name the same frames become one item."""
        files: dict[str, list[Sample]] = {}
        for sample in self._usable:
            own = sample if self.heeds_splits else sample._replace(split=None)
            files.setdefault(probe(sample.path, self.cache).content, []).append(own)
        if not self.heeds_splits and any(sample.split for sample in self._usable):
            log.warning("This run does not read the rows' splits, as it never has. A new run would.")
        rows = [
            SplitRow(s, printable(short_name_of(s)), frames_of(file, s.cut), s.split, not s.labelled_by)
            for file, own in files.items()
            for s in own
        ]
        tests = (each.sample for each in self._listed.skipped if isinstance(each, Withheld) and self.heeds_splits)
        barred = [frames_of(content_of(s.path, self.cache), s.cut) for s in tests if s.path.exists()]
        chosen = marked(rows) or map(frames_of, _held_out(files, self.validation))
        free = {*left_to_train(rows, barred, ())}
        rows = [row for row in rows if row in free or row.split == "validation" or not barred]
        self._sides = training, references = self.divided(rows, chosen, list, lambda s: (s.caption, s.crop))
        if not training:
            raise UserError("data.path: every file is held out; add some to train on, or give some the split train")
        if self.validation and all(sample.labelled_by for sample in self._usable):
            log.warning("Every caption is model-labelled, and so no reference; caption some clips yourself.")
        items = Items(self._grouped(training), self._grouped(references))
        return {name: task.prepared(items) for name, task in self.tasks.items()}

    def is_as_before(self, past: dict[str, Any], traces: Traces) -> bool:
        training, held_out = ([sample.path for sample in side] for side in self._sides)
        trains_alike = past.get("examples") == self._shape()["examples"]
        count = len(self.items["caption"].validation)
        return trains_alike and self.fits_previews(count) and traces.allow_files(held_out, training)

    def _grouped(self, samples: list[Sample]) -> list[Item]:
        captions: dict[Sample, list[str]] = {}
        for sample in samples:
            captions.setdefault(sample._replace(caption="", labelled_by="", split=None), []).append(sample.caption)
        return [Item(OnDisk(sample, self.cache), tuple(own)) for sample, own in captions.items()]

    def gap(self) -> float | None:
        spans = [OnDisk(sample, self.cache).span() for sample in self._usable]
        rates = [rate for frames, rate in spans if frames > 1]
        return self._video.gap(statistics.median(rates)) if rates else None


def _held_out(files: dict[str, list[Sample]], share: float) -> dict[str, list[Sample]]:
    """Choose validation files by content hash, so that a file keeps its split as others are added.

    More are added until two have different captions, and one file is always left to train on. Model-labelled captions
    are not used as references.
    """
    references = {content: [sample for sample in own if not sample.labelled_by] for content, own in files.items()}
    free = (content for content, own in files.items() if all(sample.split is None for sample in own))
    order = sorted(content for content in free if references[content])[: len(files) - 1]
    if not share or not order:
        return {}

    def captions_of(content: str) -> set[str]:
        return {sample.caption.casefold() for sample in references[content]}

    below = [each for each in order if int(each, 16) < share * 16 ** len(each)]
    differing = next((each for each in order if captions_of(each) != captions_of(order[0])), order[0])
    return {content: references[content] for content in (order[0], *below, differing)}
