"""The data module behind every source of captioned clips: it caches them and serves a regime's batches."""

import contextlib
import itertools
import logging
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from lightning_video.core.batches import (
    Chunk,
    ClipBatch,
    DataSpec,
    Encoder,
    Encoding,
    History,
    LatentBatch,
    Picture,
    Text,
)
from lightning_video.core.draws import Draws, seed_of
from lightning_video.core.errors import UserError
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.buckets import Shape
from lightning_video.datasets.cache import Cache, CacheError, Clip, Entry, Joined
from lightning_video.datasets.changes import digest
from lightning_video.datasets.learner import Learner
from lightning_video.datasets.order import Mixture
from lightning_video.datasets.ranks import Ranks, Replicas, progress

TRAINING_SET_LOSS = "training_set_loss"  # validation's loss where nothing is held out
BLACK = 0.02  # a mask that is nowhere brighter than this leaves nothing to learn

log = logging.getLogger(__name__)


class Span(NamedTuple):
    """Frames `[first, end)` of a file, which is known by its content."""

    file: str
    first: int
    end: int


class Item(NamedTuple):
    """A cached clip, and the chunks of it that may be a target."""

    clip: Clip
    entry: Entry
    chunks: range
    source: int = 0
    target: Entry | None = None  # the same clip at a smaller size, which history does not come from
    spans: tuple[Span, ...] = ()  # where each chunk of the entry comes from
    split: Literal["train", "validation"] | None = None  # the side that the user has put it on
    picture: tuple[Entry, ...] = ()  # for each chunk, the latents and any rows of an image-to-video model's picture
    mask: Entry | None = None  # each chunk's loss weights

    @property
    def bucket(self) -> tuple[int, ...]:
        """The shape key. Items with the same one can share a batch."""
        return self.entry.shape[1:] + (self.target.shape[-2:] if self.target else ())


class Splits(NamedTuple):
    training: list[Item]
    validation: list[Item]


def digest_of(items: list[Item]) -> str:
    return digest([(item.clip.key, item.clip.caption, item.chunks) for item in items])


class LossWeights(NamedTuple):
    """Averages a mask's red channel over the pixels and frames of each latent, to `[B, 1, T, h, w]` in [0, 1]."""

    stride: int
    time_stride: int

    @property
    def fingerprint(self) -> str:
        return repr(self)

    def encode(self, pixels: Tensor, draws: Draws) -> Tensor:
        first = pixels[:, :1, :1].expand(-1, -1, self.time_stride - 1, -1, -1)  # it has a latent frame to itself
        weights = (torch.cat([first, pixels[:, :1]], 2) + 1) / 2
        return F.avg_pool3d(weights, (self.time_stride, self.stride, self.stride)).clamp(0, 1)


def _pieces(clip: Clip) -> Sequence[Clip]:
    """Return the parts of a clip that are cached separately: itself, or its chunks and an overlapping last one."""
    return getattr(clip, "pieces", (clip,))


class Samples(Dataset[ClipBatch | LatentBatch]):
    """A dataset of samples by index. Training visits the items in a seeded order, and validation in their own."""

    def __init__(
        self, items: list[Item], encoding: Encoding | None, texts: dict[str, Entry], order: Mixture | None
    ) -> None:
        self.items, self.texts, self.order = items, texts, order
        self.encoded = encoding is not None
        self.has_masks = any(item.mask for item in items)
        if encoding is not None:  # the encoders themselves stay out of loader workers
            self.window, self.chunks_per_sample = encoding.window, encoding.chunks_per_sample
            self.length, self.negative = encoding.text.length, encoding.text.negative
            if order is not None and encoding.dropped is not None:
                self.negative = encoding.dropped

    def __len__(self) -> int:
        return len(self.items)

    def _text(self, caption: str) -> Text:
        return Text.padded(self.texts[caption].read(), self.length)

    def _chunk(self, item: Item, index: int) -> Chunk:
        if item.picture:
            latents, (given, *rows) = item.entry.read(index), (part.read(index) for part in item.picture)
            return Chunk(
                latents, Picture(given, rows[0] if rows else torch.empty(0), torch.tensor(latents.shape[1] > 1))
            )
        entry, first = item.entry, max(index - self.window.reach, 0)
        chunks = entry.read(slice(first, index + 1))
        if first:
            chunks = torch.cat([entry.read(slice(0, 1)), chunks])  # for the anchor
        if chunks.shape[2] < self.window.chunk:  # a short clip's chunks overlap, and the window would cut them wrongly
            chunks = chunks[-1:]
        latents, history = self.window.cut(chunks.transpose(0, 1).flatten(1, 2)[None], len(chunks) - 1)
        return Chunk(item.target.read(index) if item.target else latents[0], History(*(part[0] for part in history)))

    def _mask(self, item: Item, index: int) -> Tensor:
        return item.mask.read(index) if item.mask else torch.ones(1, *item.entry.shape[2:])

    def __getitem__(self, sample_index: int) -> ClipBatch | LatentBatch:
        count = len(self.items)
        item = self.items[sample_index % count if self.order is None else self.order.at(sample_index)]
        pick = random.Random(seed_of(self.order.seed if self.order else 0, "chunk", sample_index)).choice
        where = torch.tensor(sample_index), torch.tensor(self.order is not None or sample_index < count)
        if not self.encoded:
            return ClipBatch(item.entry.read(pick(item.chunks)) / 127.5 - 1, *where, cast(Any, item.clip.caption))
        indices = [pick(item.chunks) for _ in range(self.chunks_per_sample)]
        chunks = [self._chunk(item, index) for index in indices]
        masks = [self._mask(item, index) for index in indices if self.has_masks]
        texts = self._text(item.clip.caption), self._text(self.negative)
        return LatentBatch(chunks, *texts, item.clip.caption, *where, masks)


def mixture(items: list[Item], weights: Sequence[float], batch: int, seed: int, repeats: Sequence[int] = ()) -> Mixture:
    """Order the items by their sources' weights or, with `repeats`, as one source that lists each item so often."""
    sources: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, item in enumerate(items):
        sources[0 if repeats else item.source][item.bucket] += [index] * (repeats[item.source] if repeats else 1)
    return Mixture([list(each.values()) for each in sources.values()], [weights[n] for n in sources], batch, seed)


class ClipData(RegimeData):
    """Cached, captioned clips. A subclass lists them and holds some out, and the regime chooses their encoding."""

    has_clips = True
    is_demo_world = False  # whether the ball judge can score samples
    weights: Sequence[float] = (1.0,)  # the sampling weight of each source
    repeats: Sequence[int] = ()  # in place of the weights: how often an epoch shows each source's items
    must_hold_out = False  # whether the run goes by `val/loss`, so that even a small set is split
    model_rate: float | None = None  # the frame rate that the regime's weights were trained at, if known
    unit: int | None = None  # what each side must be a multiple of; a regime that sets it takes several sizes
    needs: DataSpec  # set by `fill`

    def __init__(self, batch_size: int, validation_batch_size: int, workers: int, cache: str | None) -> None:
        super().__init__(batch_size, validation_batch_size, workers)
        self.cache = Cache(cache)
        self.held_out: list[dict[str, Any]] = []  # what a checkpoint says of each held-out sample

    @property
    def uses_ends(self) -> bool:
        """Whether, without history, clips are used up to their last frame. A resumed run keeps its choice."""
        return self.past is None or bool(self.past.get("ends"))

    @property
    def scores_training_set(self) -> bool:
        """Whether validation is on clips that are also trained on."""
        return any(record.get("trained") for record in self.held_out)

    def rate(self) -> float:
        return self.check().fps

    def sizes(self) -> list[tuple[int, int]]:
        """List each (height, width) that batches come in, starting with that of `check`."""
        return [self.check()[:2]]

    def shapes(self, needs: DataSpec) -> list[Shape]:
        """List the largest (frames, height, width) that batches may come in."""
        return [(needs.frames, *size) for size in self.sizes()]

    def check_smaller(self, height: int, width: int) -> None:
        if self.unit is not None and (height % self.unit or width % self.unit):
            raise UserError(
                f"data: the reduced {height}x{width} is no multiple of {self.unit}; change data.reductions or .smaller"
            )

    def find_rate(self, ranks: Ranks) -> None:
        """Measure the clips' frame rate. Until then, the rate that `check` gives is provisional."""

    def survey(self, needs: DataSpec, ranks: Ranks) -> None:
        """Find the usable clips, without an encoder. Until then, the sizes are provisional."""

    def split(self, cached: Callable[[Sequence[Clip]], list[Item]]) -> Splits:
        """Return the training and held-out items. `cached` encodes clips, skipping unusable ones with a warning."""
        raise NotImplementedError

    def settle(self, regime: Learner, ranks: Ranks, check: Callable[[Any], None]) -> DataSpec:
        """Survey the clips and return the regime's needs. Run `check` again if their size or rate has changed."""
        before = self.check(), self.sizes()
        self.find_rate(ranks)
        needs = regime.needs(self)
        self.survey(needs, ranks)
        if (self.check(), self.sizes()) != before:
            check(self)
        return needs

    def _entry(self, clip: Clip, frames: int, encoder: Encoder | None) -> Entry:
        head, *tail = (self.cache.clip(piece, frames, encoder) for piece in _pieces(clip))
        return cast(Entry, Joined(head, *tail)) if tail else head

    def picture_of(self, clip: Clip, needs: DataSpec) -> tuple[Entry, ...]:
        return tuple(self._entry(clip, needs.frames, part) for part in needs.pictures.parts) if needs.pictures else ()

    def _mask_of(self, clip: Clip, needs: DataSpec) -> Entry | None:
        if (mask := getattr(clip, "mask", None)) is None or needs.codec is None:
            return None
        return self.cache.clip(mask, needs.frames, LossWeights(needs.codec.stride, needs.time_stride), "masks")

    def _cached(self, clips: Sequence[Clip], needs: DataSpec, ranks: Ranks) -> list[Item]:
        items, skipped = [], []
        pieces = {piece.key: piece for clip in clips for piece in _pieces(clip)}
        for clip in ranks.share(list(pieces.values()), "Encoding clips"):
            with contextlib.suppress(UserError):  # every rank meets it again below
                self._entry(clip, needs.frames, needs.codec), self.picture_of(clip, needs)
        for clip in ranks.share([clip for clip in clips if getattr(clip, "mask", None)], "Reading masks"):
            with contextlib.suppress(UserError):
                self._mask_of(clip, needs)
        for clip in progress(clips, "Encoding clips"):
            try:
                entry, mask = self._entry(clip, needs.frames, needs.codec), self._mask_of(clip, needs)
                items.append(Item(clip, entry, range(entry.length), picture=self.picture_of(clip, needs), mask=mask))
                if mask and mask.read().max() < BLACK:
                    log.warning(
                        "The mask of %s is black, so nothing is learnt from it; paint white what to learn.", clip.name
                    )
            except CacheError:
                raise
            except UserError as error:
                skipped.append(f"{clip.name}: {error}")
                log.warning("Skipped %s", skipped[-1])
        if not items:
            raise UserError(f"data.path: no clip can be used. {skipped[0]}")
        return items

    def recalled(self, clip: Clip) -> Entry | None:
        """Return the cache entry of a clip that can no longer be read, if that is enough to score it."""
        if self.needs.pictures is None and (self.needs.builder is None or not self.needs.builder.with_pixels):
            with contextlib.suppress(UserError):
                return self.cache.clip(clip, self.needs.frames, self.needs.codec)
        return None

    def _texts(self, items: list[Item], encoding: Encoding, ranks: Ranks) -> dict[str, Entry]:
        text, clips = encoding.text, {(item.clip.name, item.clip.caption): None for item in items}
        bare = {each: each for each in (text.negative, encoding.dropped) if each is not None}
        captions = {**bare, **{caption: text.prefix + caption for _, caption in clips}}
        for caption in ranks.share(list(captions.values()), "Encoding captions"):
            with contextlib.suppress(UserError):
                self.cache.caption(caption, text)
        texts = {key: self.cache.caption(captions[key], text) for key in progress(captions, "Encoding captions")}
        lengths = [(name, texts[caption].length) for name, caption in [*clips, ("text.negative", text.negative)]]
        if cut := [f"{name} ({length} tokens)" for name, length in lengths if length > text.length]:
            log.warning(
                "%d captions are truncated to text.length=%d tokens; shorten them, or raise it for a new model: %s",
                *(len(cut), text.length, ", ".join(cut[:10]) + (", ..." if len(cut) > 10 else "")),
            )
        return texts

    def fill(self, needs: DataSpec, ranks: Ranks) -> dict[str, Entry]:
        """Encode what the cache lacks, and set `splits`. Returns the captions' entries."""
        if (encoder := needs.encoding or needs.builder) is not None:
            encoder.ready(ranks.device)
            _ = encoder.codec.fingerprint  # a codec that cannot be read is no fault of a clip's
            _ = needs.pictures and needs.pictures.parts  # nor is an image encoder
        self.cache.sweep()
        self.needs = needs
        self.splits = self.split(lambda clips: self._cached(clips, needs, ranks))
        items = self.splits.training + self.splits.validation
        return self._texts(items, needs.encoding, ranks) if needs.encoding else {}

    def datasets(self, regime: Learner) -> tuple[Samples, Samples]:
        needs = self.settle(regime, ranks := Ranks.of(regime.trainer.strategy), regime.check)
        monitored = (getattr(each, "monitor", None) or "" for each in regime.trainer.callbacks)  # type: ignore[attr-defined]
        self.must_hold_out |= any(name.startswith("val/loss") for name in monitored)
        texts, (training, held_out) = self.fill(needs, ranks), self.splits
        self._order = order = mixture(
            training,
            self.weights,
            self.batch_size * regime.accumulate * Replicas.of(regime.trainer).size,
            regime.seed,
            self.repeats,
        )
        # The preview comes from the first batch, so the fullest bucket goes first.
        counts = Counter(item.bucket for item in held_out)
        held_out = sorted(held_out, key=lambda item: (-counts[item.bucket], item.bucket))
        if needs.builder is not None:
            return needs.builder.samples(training, order), needs.builder.samples(held_out, None)
        return Samples(training, needs.encoding, texts, order), Samples(held_out, needs.encoding, texts, None)

    def epoch_steps(self, batch: int) -> int:
        return self._order.steps

    def buckets(self, validation: Samples) -> list[int]:
        return [len(list(run)) for _, run in itertools.groupby(item.bucket for item in validation.items)]

    def state_dict(self) -> dict[str, Any]:
        own = {"clips": digest_of(self.splits.training), "held_out": self.held_out, "ends": self.uses_ends}
        return super().state_dict() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if "inventory" not in state_dict and state_dict["clips"] != digest_of(self.splits.training):
            log.warning("The clips or captions have changed since the checkpoint; training goes on with the new ones.")
