"""Prompts without clips, for ODE regression and for distilling on the student's own rollouts."""

from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from lightning_video.core.batches import ClipFormat, Needs
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, Positive, Whole, described
from lightning_video.core.pickles import read_pickle
from lightning_video.data.cache import Clip, Entry
from lightning_video.data.clips import ClipData, Item, Splits
from lightning_video.data.helios_cache import Captioned, embedding_of, pickles_in
from lightning_video.data.prompts import read_prompts
from lightning_video.data.ranks import Ranks, progress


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
        fps: The rate at which samples are played.
        validation_prompts: Validation samples from so many of the first prompts. They are trained on too.
    """

    has_clips = False

    @described
    def __init__(
        self,
        path: Location,
        *,
        size: tuple[Count, Count] = (64, 64),
        fps: Positive = 16.0,
        validation_prompts: Whole = 4,
        batch_size: Count = 8,
        validation_batch_size: Count = 4,
        workers: Whole = 0,
        cache: Location | None = None,
    ) -> None:
        super().__init__(batch_size, validation_batch_size, workers, cache)
        self.path, self.format, self.validation_prompts = absolute(path), ClipFormat(*size, fps), validation_prompts

    @cached_property
    def _listed(self) -> list[Any]:
        with about("data.path"):
            return [*(pickles_in if self.path.is_dir() else read_prompts)(self.path)]

    def check(self) -> ClipFormat:
        _ = self._listed
        return self.format

    def fill(self, needs: Needs, ranks: Ranks) -> dict[str, Entry]:
        encoding, texts = needs.encoding, {}
        if encoding is None:
            raise UserError("data: these are prompts alone, and this experiment trains on clips; use data=folder")
        encoding.ready(ranks.device)
        for path in progress(self._listed, "Reading prompts") if self.path.is_dir() else ():
            file = read_pickle(path, "prompt_raw", "prompt_embed")
            with about(str(path)):
                texts[str(file["prompt_raw"])] = embedding_of(path, file, encoding)
        codec = encoding.codec
        blank = cast(
            Entry,
            Blank((1, codec.channels, encoding.window.chunk, *(int(side) // codec.stride for side in self.format[:2]))),
        )
        items = [
            Item(cast(Clip, Captioned(f"prompt {number}", prompt, prompt)), blank, range(1))
            for number, prompt in enumerate(texts or self._listed, 1)
        ]
        self.splits = Splits(items, items[: self.validation_prompts])
        return texts | self._texts([] if texts else items, encoding, ranks)
