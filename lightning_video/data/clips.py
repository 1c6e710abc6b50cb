"""The data module behind every source of captioned clips: it caches them and serves a regime's batches."""

import contextlib
import hashlib
import logging
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from lightning_video.core.batches import Chunk, ClipBatch, Encoding, History, LatentBatch, Needs
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError
from lightning_video.data.base import RegimeData
from lightning_video.data.cache import Cache, CacheError, Clip, Entry
from lightning_video.data.order import item_at

log = logging.getLogger(__name__)


class Item(NamedTuple):
    """A cached clip, and the chunks of it that may be a target."""

    clip: Clip
    entry: Entry
    chunks: range


class Splits(NamedTuple):
    training: list[Item]
    validation: list[Item]


class Samples(Dataset[ClipBatch | LatentBatch]):
    """One sample for each place. Training visits the items in a seeded order; validation, in their own."""

    def __init__(self, items: list[Item], encoding: Encoding | None, texts: dict[str, Entry], seed: int | None) -> None:
        self.items, self.texts, self.seed = items, texts, seed
        self.encoded = encoding is not None
        if encoding is not None:  # the encoders themselves stay out of loader workers
            self.window, self.picks = encoding.window, encoding.picks
            self.length, self.negative = encoding.text.length, encoding.text.negative

    def __len__(self) -> int:
        return len(self.items)

    def _text(self, caption: str) -> Tensor:
        rows = self.texts[caption].read()
        return F.pad(rows, (0, 0, 0, self.length - len(rows)))

    def _chunk(self, entry: Entry, index: int) -> Chunk:
        first = max(index - self.window.reach, 0)
        chunks = entry.read(slice(first, index + 1))
        if first:
            chunks = torch.cat([entry.read(slice(0, 1)), chunks])  # for the anchor
        latents, history = self.window.cut(chunks.transpose(0, 1).flatten(1, 2)[None], len(chunks) - 1)
        return Chunk(latents[0], History(history.frames[0], history.present[0]))

    def __getitem__(self, place: int) -> ClipBatch | LatentBatch:
        count = len(self.items)
        item = self.items[place % count if self.seed is None else item_at(place, count, self.seed)]
        pick = random.Random(seed_of(self.seed or 0, "chunk", place)).choice
        where = torch.tensor(place), torch.tensor(self.seed is not None or place < count)
        if not self.encoded:
            return ClipBatch(item.entry.read(pick(item.chunks)) / 127.5 - 1, *where)
        chunks = [self._chunk(item.entry, pick(item.chunks)) for _ in range(self.picks)]
        return LatentBatch(chunks, self._text(item.clip.caption), self._text(self.negative), item.clip.caption, *where)


class ClipData(RegimeData):
    """Subclasses say what the clips are, and which chunks are held out. The regime says what is made of them."""

    is_demo_world = False  # whether the ball judge can score samples

    def __init__(self, batch_size: int, validation_batch_size: int, workers: int, cache: str | None) -> None:
        super().__init__(batch_size, validation_batch_size, workers)
        self.cache = Cache(cache)

    def split(self, cached: Callable[[Sequence[Clip]], list[Item]]) -> Splits:
        """`cached` encodes clips, and leaves out with a warning those that cannot be used."""
        raise NotImplementedError

    def _cached(self, clips: Sequence[Clip], needs: Needs) -> list[Item]:
        codec = needs.encoding and needs.encoding.codec
        items, skipped = [], []
        trainer = self.trainer
        if trainer is not None and trainer.world_size > 1:  # each rank encodes a share, and then all find the rest
            for clip in clips[trainer.global_rank :: trainer.world_size]:
                with contextlib.suppress(UserError):
                    self.cache.clip(clip, needs.frames, codec)
            trainer.strategy.barrier()
        for clip in tqdm(clips, "Encoding clips", unit="clip", delay=2, mininterval=1, leave=False):
            try:
                entry = self.cache.clip(clip, needs.frames, codec)
                items.append(Item(clip, entry, range(entry.length)))
            except CacheError:
                raise
            except UserError as error:
                skipped.append(f"{clip.name}: {error}")
                log.warning("Skipped %s", skipped[-1])
        if not items:
            raise UserError(f"data.path: no clip can be used. {skipped[0]}")
        return items

    def _texts(self, items: list[Item], encoding: Encoding) -> dict[str, Entry]:
        text, clips = encoding.text, {item.clip.name: item.clip.caption for item in items}
        texts = {
            caption: self.cache.caption(caption, text) for caption in dict.fromkeys([text.negative, *clips.values()])
        }
        lengths = {name: texts[caption].length for name, caption in [*clips.items(), ("text.negative", text.negative)]}
        if cut := [f"{name} ({length} tokens)" for name, length in lengths.items() if length > text.length]:
            log.warning(
                "%d captions are truncated to text.length=%d tokens; raise it to keep them whole: %s",
                *(len(cut), text.length, ", ".join(cut[:10]) + (", ..." if len(cut) > 10 else "")),
            )
        return texts

    def datasets(self, regime: Any) -> tuple[Samples, Samples]:
        needs = regime.needs(self)
        if needs.encoding is not None:
            _ = needs.encoding.codec.fingerprint  # a codec that cannot be read is no fault of a clip's
        self.splits = self.split(lambda clips: self._cached(clips, needs))
        items = self.splits.training + self.splits.validation
        texts = self._texts(items, needs.encoding) if needs.encoding else {}
        training = Samples(self.splits.training, needs.encoding, texts, regime.seed)
        return training, Samples(self.splits.validation, needs.encoding, texts, None)

    def state_dict(self) -> dict[str, Any]:
        clips = [(item.clip.key, item.clip.caption, item.chunks) for item in self.splits.training]
        return {"clips": hashlib.sha256(repr(clips).encode()).hexdigest()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict != self.state_dict():
            log.warning("The clips or captions have changed since the checkpoint; training goes on with the new ones.")
