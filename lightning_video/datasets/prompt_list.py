"""Prompts without clips, for ODE regression and for distilling on the student's own rollouts."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from lightning_video.core.batches import ClipFormat, DataSpec
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, Positive, Whole, described
from lightning_video.core.pickles import read_pickle
from lightning_video.datasets.cache import Clip, Entry
from lightning_video.datasets.changes import Line
from lightning_video.datasets.clips import ClipData, Item, Splits, digest_of
from lightning_video.datasets.helios_cache import Captioned, embedding_of, pickles_in, signature
from lightning_video.datasets.prompts import read_prompts
from lightning_video.datasets.ranks import Ranks, progress
from lightning_video.media.pictures import DEFAULT_FPS


class Blank(NamedTuple):
    """One chunk of zeros, which gives a batch its shape."""

    shape: tuple[int, ...]

    def read(self, index: Any = slice(None)) -> Tensor:
        return torch.zeros(self.shape)


class Prompts(ClipData):
    """Captions for a regime that makes its own videos.

    Args:
        path: A text file with a prompt on each line, or a folder of Helios's encoded prompts or ODE pairs.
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
    def _listed(self) -> list[Any]:
        with about("data.path"):
            return [*(pickles_in if self.path.is_dir() else read_prompts)(self.path)]

    def rate(self) -> float:
        return self.fps or (self.past or {}).get("fps") or self.model_rate or DEFAULT_FPS

    def check(self) -> ClipFormat:
        _ = self._listed
        return ClipFormat(*self.size, self.rate())

    def inventory(self) -> Iterator[Line]:
        if self.path.is_dir():
            return (Line.of(path.name, signature(path)) for path in self._listed)
        return (Line.of(f"'{prompt[:40]}'", prompt) for prompt in self._listed)

    def fill(self, needs: DataSpec, ranks: Ranks) -> dict[str, Entry]:
        encoding, texts = needs.encoding, {}
        if encoding is None:
            raise UserError("data: these are prompts alone, and this experiment trains on clips; use data=folder")
        encoding.ready(ranks.device)
        for path in progress(self._listed, "Reading prompts") if self.path.is_dir() else ():
            file = read_pickle(path, "prompt_raw", "prompt_embed")
            with about(str(path)):
                texts[str(file["prompt_raw"])] = embedding_of(path, file, encoding)
        codec = encoding.codec
        shape = (1, codec.channels, encoding.window.chunk, *(side // codec.stride for side in self.size))
        blank = cast(Entry, Blank(shape))

        def items_of(prompts: Iterable[str]) -> list[Item]:
            clips = (Captioned(f"prompt {number}", prompt, prompt) for number, prompt in enumerate(prompts, 1))
            return [Item(cast(Clip, clip), blank, range(1)) for clip in clips]

        items, past = items_of(texts or self._listed), self.past or {}
        first = [{"caption": item.clip.caption} for item in items[: self.validation_prompts]]
        self.held_out = past.get("held_out", first)
        self.comparable = not past or "held_out" in past or past.get("clips") == digest_of(items)
        self.splits = Splits(items, validation := items_of(record["caption"] for record in self.held_out))
        unread = [item for item in items + validation if item.clip.caption not in texts]
        return texts | self._texts(unread, encoding, ranks)
