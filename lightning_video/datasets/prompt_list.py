"""Prompts without clips, for ODE regression and for distilling on the student's own rollouts."""

import logging
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from lightning_video.core.batches import ClipFormat, DataSpec
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, Positive, Whole, described
from lightning_video.core.pickles import read_pickle
from lightning_video.datasets.cache import CacheError, Clip, Entry
from lightning_video.datasets.changes import Line
from lightning_video.datasets.clips import ClipData, Item, Splits, digest_of
from lightning_video.datasets.file_clip import FileClip, printable
from lightning_video.datasets.folder import lines_of, nothing_usable
from lightning_video.datasets.helios_cache import Captioned, embedding_of, pickles_in, signature
from lightning_video.datasets.listing import Sample, Scan, Skipped, listed
from lightning_video.datasets.prompts import read_prompts
from lightning_video.datasets.ranks import Ranks, progress
from lightning_video.datasets.survey import content_of, part_of, probe, stamp
from lightning_video.media.pictures import DEFAULT_FPS

log = logging.getLogger(__name__)


class Blank(NamedTuple):
    """One chunk of zeros, which gives a batch its shape."""

    shape: tuple[int, ...]

    def read(self, index: Any = slice(None)) -> Tensor:
        return torch.zeros(self.shape)[index]


class Ends(NamedTuple):
    """A picture, or a clip's first and last frame, as one chunk from which a model's pictures can be taken."""

    clip: FileClip  # of all its frames

    @property
    def name(self) -> str:
        return self.clip.name

    @property
    def caption(self) -> str:
        return self.clip.caption

    @property
    def key(self) -> str:
        return f"ends of {self.clip.key}"

    def chunks(self, frames: int) -> Iterator[Tensor]:
        ends = list(self.clip.frames(range(0, self.clip.length, max(self.clip.length - 1, 1))))
        yield torch.stack([*ends[:1] * (frames - 1), ends[-1]], 1)


class Prompts(ClipData):
    """Captions for a regime that makes its own videos.

    Args:
        path: A text file with a prompt on each line, or a folder of Helios's encoded prompts or ODE pairs. For an
            image-to-video model, a folder of captioned pictures or clips, of which the first frames are used.
        size: The (height, width) to generate at.
        fps: The rate at which samples are played; by default that which the weights were trained at, or else 16.
        validation_prompts: How many of the first prompts validation samples from. They are trained on too.
    """

    has_clips = False

    @described
    def __init__(
        self,
        path: Location,
        *,
        size: tuple[Count, Count] = (64, 64),
        fps: Positive | None = None,
        validation_prompts: Whole = 4,
        batch_size: Count = 8,
        validation_batch_size: Count = 4,
        workers: Whole = 0,
        cache: Location | None = None,
    ) -> None:
        super().__init__(batch_size, validation_batch_size, workers, cache)
        self.path, self.size, self.fps, self.validation_prompts = absolute(path), size, fps, validation_prompts

    @cached_property
    def _scan(self) -> Scan:
        return listed(self.path)

    @cached_property
    def _has_pictures(self) -> bool:
        with about("data.path"):
            return self.path.is_dir() and not any(self.path.glob("*.pt")) and bool(self._scan.samples)

    @cached_property
    def _listed(self) -> list[Any]:
        with about("data.path"):
            if self._has_pictures:
                return self._scan.samples
            return [*(pickles_in if self.path.is_dir() else read_prompts)(self.path)]

    def rate(self) -> float:
        return self.fps or (self.past or {}).get("fps") or self.model_rate or DEFAULT_FPS

    def check(self) -> ClipFormat:
        _ = self._listed
        return ClipFormat(*self.size, self.rate())

    def inventory(self) -> Iterator[Line]:
        if self._has_pictures:
            return lines_of(self._listed, partial(content_of, cache=self.cache))
        if self.path.is_dir():
            return (Line.of(path.name, signature(path)) for path in self._listed)
        return (Line.of(f"'{prompt[:40]}'", prompt) for prompt in self._listed)

    def _ends(self, sample: Sample, needs: DataSpec) -> Clip:
        state, facts = stamp(sample.path), probe(sample.path, self.cache)
        times = part_of(sample, facts).times
        if len(times) == 1 and needs.pictures and needs.pictures.last == "required":
            raise UserError("it is a still, and this model needs a first and a last frame")
        return Ends(FileClip(sample, 0, facts.content, state, float(times[0]), None, self.check(), 1, len(times)))

    def _pictured(self, blank: Entry, needs: DataSpec) -> list[Item]:
        items, skipped = [], list(self._scan.skipped)
        for sample in progress(self._listed, "Encoding pictures"):
            try:
                clip = self._ends(sample, needs)
                items.append(Item(clip, blank, range(1), picture=self.picture_of(clip, needs)))
            except CacheError:
                raise
            except UserError as error:
                skipped.append(Skipped(sample.path, str(error)))
        if not items:
            raise nothing_usable("data.path", self.path, skipped)
        for path, reason in skipped:
            log.warning("Skipped %s: %s", printable(path), printable(reason))
        return items

    def fill(self, needs: DataSpec, ranks: Ranks) -> dict[str, Entry]:
        encoding, texts = needs.encoding, {}
        if encoding is None:
            raise UserError("data: these are prompts alone, and this experiment trains on clips; use data=folder")
        if needs.pictures and needs.pictures.required and not self._has_pictures:
            raise UserError(
                "data.path: an image-to-video model needs a folder of captioned pictures or clips; give one"
            )
        encoding.ready(ranks.device)
        for path in progress(self._listed, "Reading prompts") if self.path.is_dir() and not self._has_pictures else ():
            file = read_pickle(path, "prompt_raw", "prompt_embed")
            with about(str(path)):
                texts[str(file["prompt_raw"])] = embedding_of(path, file, encoding)
        codec = encoding.codec
        shape = (1, codec.channels, encoding.window.chunk, *(side // codec.stride for side in self.size))
        blank = cast(Entry, Blank(shape))

        def items_of(prompts: Iterable[str]) -> list[Item]:
            clips = (Captioned(f"prompt {number}", prompt, prompt) for number, prompt in enumerate(prompts, 1))
            return [Item(cast(Clip, clip), blank, range(1)) for clip in clips]

        items = self._pictured(blank, needs) if self._has_pictures else items_of(texts or self._listed)
        past = self.past or {}
        first = [{"caption": item.clip.caption} for item in items[: self.validation_prompts]]
        self.held_out = past.get("held_out", first)
        self.comparable = not past or "held_out" in past or past.get("clips") == digest_of(items)
        captions = [record["caption"] for record in self.held_out]
        validation = items[: len(captions)] if self._has_pictures else items_of(captions)
        self.comparable &= [item.clip.caption for item in validation] == captions
        self.splits = Splits(items, validation)
        unread = [item for item in items + validation if item.clip.caption not in texts]
        return texts | self._texts(unread, encoding, ranks)
