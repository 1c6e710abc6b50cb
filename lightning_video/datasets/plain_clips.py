"""Captioned clips from a loader that is not ours. They are encoded as they come, and nothing is stored."""

import functools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.data import default_collate

from lightning_video.core.batches import CaptionEncoder, ClipFormat, Encoder
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.datasets.cache import Cache, Clip, Entry
from lightning_video.datasets.clips import ClipData, Item, Samples
from lightning_video.datasets.order import Mixture
from lightning_video.datasets.plain import Plain, Row
from lightning_video.media.video_in import fitted

KEPT_CAPTIONS = 64  # captions whose embeddings stay in memory

log = logging.getLogger(__name__)


class _Chunks:
    """Reads like a clip's entry in the cache, and encodes only the chunks that are read."""

    def __init__(self, key: str, pixels: list[Tensor], codec: Encoder | None) -> None:
        self.key, self.pixels, self.codec, self.length = key, pixels, codec, len(pixels)
        self._made: dict[int, Tensor] = {}

    def _chunk(self, number: int) -> Tensor:
        if self.codec is None:
            return ((self.pixels[number] + 1) * 127.5).round().byte()
        if number not in self._made:
            self._made[number] = self.codec.encode(self.pixels[number][None], Draws((self.key,), [number]))[0].cpu()
        return self._made[number]

    def read(self, index: Any = slice(None)) -> Tensor:
        numbers = range(self.length)[index]
        return self._chunk(numbers) if isinstance(numbers, int) else torch.stack(list(map(self._chunk, numbers)))


class _Caption(NamedTuple):
    rows: Tensor
    length: int

    def read(self) -> Tensor:
        return self.rows


class PassingCache(Cache):
    """A `Cache` that encodes clips and captions on demand, and writes nothing to disk."""

    def __init__(self) -> None:
        super().__init__(None)
        self._encoded: Any = functools.lru_cache(KEPT_CAPTIONS)(lambda caption, text: text.encode(caption))
        self._has_cut = False

    def clip(self, clip: Clip, frames: int, codec: Encoder | None, kind: str = "latents") -> Entry:
        return cast(Entry, _Chunks(clip.key, list(clip.chunks(frames)), codec))

    def caption(self, caption: str, text: CaptionEncoder) -> Entry:
        entry = _Caption(*self._encoded(caption, text))
        if entry.length > text.length and not self._has_cut:
            log.warning("Captions are truncated to text.length=%d tokens, such as: %s", text.length, caption)
            self._has_cut = True
        return cast(Entry, entry)


def check_length(frames: Tensor, needed: int) -> None:
    if len(frames) < needed:
        raise UserError(f"a clip has {len(frames)} frames, and this regime needs {needed}; give longer clips")


class _Given(NamedTuple):
    name: str
    caption: str
    key: str  # which seeds the codec's noise
    frames: Tensor
    size: tuple[int, int]

    def chunks(self, frames: int) -> Iterator[Tensor]:
        check_length(self.frames, frames)
        for chunk in self.frames.split(frames)[: len(self.frames) // frames]:
            yield torch.stack([fitted(frame.numpy(), *self.size) for frame in chunk], 1)


class _InBatch(Mixture):
    """The order of a batch whose items the user's loader has already chosen."""

    def __init__(self, sample_indices: list[int], seed: int) -> None:
        self.sample_indices, self.seed = sample_indices, seed

    def at(self, sample_index: int) -> int:
        return self.sample_indices.index(sample_index)


class PlainClips(Plain, ClipData):
    def begin(self, row: Row) -> None:
        height, width = row["video"].shape[1:3]
        self.cache, self._format = PassingCache(), ClipFormat(height, width, self.fps)
        self.held_out = []

    def check(self) -> ClipFormat:
        return self._format

    def setup(self, stage: str) -> None:
        self.needs = self.regime.needs(self)
        if (encoder := self.needs.encoding or self.needs.builder) is not None:
            encoder.ready(self.regime.trainer.strategy.root_device)

    def _items(self, rows: list[Row], sample_indices: list[int], training: bool) -> Iterator[Item]:
        """Yield a batch's items. If the regime allows short clips, cut all to the shortest one's usable length."""
        needs, shortest = self.needs, min(len(row["video"]) for row in rows)
        is_short = needs.allows_short_clips and shortest < needs.frames
        cut = shortest - (shortest - 1) % needs.time_stride if is_short else None
        for row, sample_index in zip(rows, sample_indices, strict=True):
            if needs.codec is not None and "caption" not in row:
                raise UserError(f"this regime needs captions; give {self.form}")
            key = repr((self.regime.seed, training, sample_index))
            clip = _Given(f"sample {sample_index}", row.get("caption", ""), key, row["video"][:cut], self._format[:2])
            entry = self.cache.clip(clip, cut or needs.frames, needs.codec)
            if cut == 1 and needs.pictures and needs.pictures.required:
                raise UserError("a clip is too short for an image-to-video model to learn from; give 5 frames or more")
            picture = self.picture_of(clip, needs._replace(frames=cut or needs.frames))
            yield Item(clip, entry, range(entry.length), picture=picture)

    def build_batch(self, rows: list[Row], sample_indices: list[int], training: bool) -> Any:
        items, texts = list(self._items(rows, sample_indices, training)), {}
        order = _InBatch(sample_indices, self.regime.seed) if training else None
        if (encoding := self.needs.encoding) is not None:
            text = encoding.text
            texts = {each: each for each in (text.negative, encoding.dropped) if each is not None}
            texts |= {item.clip.caption: text.prefix + item.clip.caption for item in items}
        entries = {key: self.cache.caption(caption, text) for key, caption in texts.items()}
        builder = self.needs.builder
        samples = Samples(items, encoding, entries, order) if builder is None else builder.samples(items, order)
        return default_collate([samples[index] for index in (sample_indices if training else range(len(items)))])
