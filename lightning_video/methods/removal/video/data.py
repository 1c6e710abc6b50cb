"""The data module behind video removal: it gives clips their holes, caches them, and serves the regime's batches."""

import contextlib
import itertools
import logging
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from lightning_video.core.batches import Chunk, ChunkEncoder, History, Window
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.cache import Cache, CacheError, Entry
from lightning_video.datasets.learner import Learner
from lightning_video.datasets.order import item_at
from lightning_video.methods.removal.paste import dilate, resized_mask, to_pixels
from lightning_video.methods.removal.video.holes import MovingMasks

SCORED_CHUNKS = 2  # chunks of a held-out clip that are scored; the second shows the seam
MAX_BORROWED_FRAMES = 64  # the most mask frames that are borrowed from another clip

T = TypeVar("T")

log = logging.getLogger(__name__)


class RemovalBatch(NamedTuple):
    chunk: Chunk  # the target, with clean targets as its history
    condition: Tensor  # [B, 4 + C, T, h, w]: the mask channels, then the latents of what the network may see
    foreground: Tensor  # [B], bool
    sample_index: Tensor
    valid: Tensor


class PairBatch(NamedTuple):
    source: Tensor  # uint8 [B, T, H, W, 3]
    target: Tensor
    mask: Tensor  # bool [B, T, H, W]
    sample_index: Tensor
    valid: Tensor


class RemovalDataSpec(NamedTuple):
    """The frames and encoders that the removal regime needs from its data module."""

    frames: int  # in a chunk
    codec: ChunkEncoder
    conditioner: ChunkEncoder
    window: Window
    dilation: int  # the most pixels by which an object's mask is dilated
    overlap: int | None  # half the chunks begin with this many frames that have no hole
    sees_source: bool  # whether paired rows show the network the source inside the hole


class Remover(Protocol):
    """What this data asks of its regime, beyond what all data does."""

    def order(self) -> RemovalDataSpec: ...
    def trains_on(self, kinds: set[str]) -> None: ...


class Shot(NamedTuple):
    """A chunk of frames with the training aspect ratio, not yet resized."""

    source: Tensor  # uint8 [T, H, W, 3]
    target: Tensor
    mask: Tensor | None  # bool [T, H, W]


class Footage(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def key(self) -> str:
        """Changes whenever its pixels or masks would."""

    @property
    def kind(self) -> str:
        """One of `paired`, `foreground` and `background`."""

    def shots(self, frames: int) -> Iterator[Shot]:
        """Yield one or more chunks of this many frames. The remainder is dropped."""


class MaskVariant(NamedTuple):
    """A clip with one of its fixed set of holes. Odd-numbered variants are mirrored."""

    footage: Footage
    number: int
    size: tuple[int, int]
    spec: RemovalDataSpec
    masks: MovingMasks
    donors: Sequence[Footage]

    def _plan(self) -> tuple[random.Random, Footage | None]:
        rng = random.Random(seed_of(self.footage.key, self.number))
        donor = rng.choice(self.donors) if self.donors and rng.random() < self.masks.borrowed else None
        return rng, donor if self.footage.kind == "background" and donor != self.footage else None

    def _random_holes(self, rng: random.Random, donor: Footage | None) -> Iterator[Tensor]:
        borrowed: list[Tensor] = []
        if donor is not None:
            with contextlib.suppress(UserError):  # the donor's fault is reported when it is encoded itself
                masks = (resized_mask(shot.mask, *self.size) for shot in donor.shots(1) if shot.mask is not None)
                borrowed = list(itertools.islice((mask[0] for mask in masks if mask.any()), MAX_BORROWED_FRAMES))
        return self.masks.moved(borrowed, rng) if borrowed else self.masks.draw(*self.size, rng)

    def _mirrored(self, pixels: Tensor) -> Tensor:
        return pixels.flip(-1) if self.number % 2 else pixels

    def _with_holes(self, frames: int) -> Iterator[tuple[Shot, Tensor]]:
        """Yield each shot with its holes at the training size. A background row uses its own mask half the time."""
        rng, donor = self._plan()
        use_own_mask, drawn = self.footage.kind != "background" or rng.random() < 0.5, None
        for shot in self.footage.shots(frames):
            if use_own_mask and shot.mask is not None:
                yield shot, resized_mask(shot.mask, *self.size)
            else:
                drawn = drawn or self._random_holes(rng, donor)
                yield shot._replace(mask=None), torch.stack(list(itertools.islice(drawn, frames)))

    def targets(self, frames: int) -> Iterator[Tensor]:
        return (self._mirrored(to_pixels(shot.target, *self.size)) for shot in self.footage.shots(frames))

    def conditions(self, frames: int) -> Iterator[Tensor]:
        spec, rng = self.spec, random.Random(seed_of(self.footage.key, self.number, "conditions"))
        reach, hides = rng.randint(0, spec.dilation), not (spec.sees_source and self.footage.kind == "paired")
        for shot, holes in self._with_holes(frames):
            holes = holes if shot.mask is None else dilate(holes, 2 * reach + 1)
            pixels = to_pixels(shot.source, *self.size, shot.mask if hides else None).masked_fill(holes & hides, 0)
            if spec.overlap is not None and rng.random() < 0.5:
                pixels[:, : spec.overlap] = to_pixels(shot.target[: spec.overlap], *self.size)
                holes = holes & (torch.arange(frames) >= spec.overlap).view(-1, 1, 1)
            yield self._mirrored(torch.cat([pixels, holes[None]]))

    def pairs(self, frames: int) -> Iterator[Tensor]:
        """Yield source, target and mask for validation. An unpaired clip gets its holes painted in as the object."""
        paint = torch.rand(3, 1, 1, 1, generator=torch.Generator().manual_seed(seed_of(self.footage.key))).round()
        for shot, holes in itertools.islice(self._with_holes(frames), SCORED_CHUNKS):
            source, target = (to_pixels(each, *self.size) for each in shot[:2])
            if self.footage.kind != "paired":
                source = torch.where(holes, 2 * paint - 1, target)
            yield torch.cat([source, target, 2.0 * holes[None] - 1])

    def cached(self, cache: Cache, chunks: Callable[[int], Iterator[Tensor]], codec: ChunkEncoder | None) -> Entry:
        key: tuple[Any, ...] = (chunks.__name__, self.footage.key, self.size, self.number % 2)
        if chunks.__name__ != "targets":
            spec, (_, donor) = self.spec, self._plan()
            drawn = self.masks.fingerprint if self.footage.kind == "background" else None
            key += (self.number, drawn, donor and donor.key, spec.dilation, spec.overlap, spec.sees_source)
        return cache.clip(_Chunks(self.footage.name, "", repr(key), chunks), self.spec.frames, codec)


class _Chunks(NamedTuple):
    name: str
    caption: str
    key: str
    chunks: Any


class _Item(NamedTuple):
    targets: Entry
    conditions: Entry
    kind: str


class TrainingSet(Dataset[RemovalBatch]):
    def __init__(self, items: list[_Item], window: Window, seed: int) -> None:
        self.items, self.window, self.seed = items, window, seed

    def __getitem__(self, sample_index: int) -> RemovalBatch:
        item = self.items[item_at(sample_index, len(self.items), self.seed)]
        index = random.Random(seed_of(self.seed, "chunk", sample_index)).randrange(item.targets.length)
        wanted = dict.fromkeys([0, *range(max(index - self.window.reach, 0), index + 1)])  # 0 holds the anchor
        joined = torch.cat([item.targets.read(chunk) for chunk in wanted], 1)
        latents, history = self.window.cut(joined[None], len(wanted) - 1)
        chunk = Chunk(latents[0], History(*(part[0] for part in history)))
        flags = map(torch.tensor, (item.kind == "foreground", sample_index, True))
        return RemovalBatch(chunk, item.conditions.read(index), *flags)


class ValidationSet(Dataset[PairBatch]):
    def __init__(self, entries: list[Entry]) -> None:
        self.entries, self.chunks = entries, min((entry.length for entry in entries), default=0)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> PairBatch:
        planes = self.entries[index % len(self)].read(slice(0, self.chunks)).transpose(0, 1).flatten(1, 2)
        source, target = (part.movedim(0, -1) for part in planes[:6].split(3))
        return PairBatch(source, target, planes[6] > 0, torch.tensor(index), torch.tensor(index < len(self)))


class MaskedClipData(RegimeData):
    """Base class of masked clips. Subclasses list the clips; each is encoded once for each of its sets of holes."""

    def __init__(
        self,
        masks: MovingMasks,
        versions: int,
        batch_size: int,
        validation_batch_size: int,
        workers: int,
        cache: str | None,
    ) -> None:
        super().__init__(batch_size, validation_batch_size, workers)
        self.masks, self.versions, self.cache = masks, versions, Cache(cache)

    def footage(self) -> Sequence[Footage]:
        """List the clips without decoding them."""
        raise NotImplementedError

    def split(self, frames: int) -> tuple[Sequence[Footage], Sequence[Footage]]:
        """Return the training clips and the held-out clips, for chunks of this many frames."""
        raise NotImplementedError

    def _cache_all(self, versions: list[MaskVariant], store: Callable[[MaskVariant], T]) -> tuple[list[T], list[str]]:
        """Cache each variant. Returns those that succeeded, and the errors of the rest."""
        trainer, stored, faults = self.trainer, [], {}
        if trainer is not None and trainer.world_size > 1:  # each rank encodes a share; all then read the cache
            for variant in versions[trainer.global_rank :: trainer.world_size]:
                with contextlib.suppress(UserError):
                    store(variant)
            trainer.strategy.barrier()
        for variant in tqdm(versions, "Encoding clips and holes", unit="clip", delay=2, mininterval=1, leave=False):
            try:
                stored += [] if variant.footage.name in faults else [store(variant)]
            except CacheError:
                raise
            except UserError as error:
                faults[variant.footage.name] = f"{variant.footage.name}: {error}"
                log.warning("Skipped %s: %s", variant.footage.name, error)
        return stored, list(faults.values())

    def item(self, variant: MaskVariant) -> _Item:
        conditions = variant.cached(self.cache, variant.conditions, variant.spec.conditioner)
        return _Item(variant.cached(self.cache, variant.targets, variant.spec.codec), conditions, variant.footage.kind)

    def epoch_steps(self, batch: int) -> int:
        """A pass shows each clip once with each of its sets of holes."""
        return math.ceil(len(self.items) / batch)

    def datasets(self, regime: Learner) -> tuple[TrainingSet, ValidationSet]:
        remover = cast(Remover, regime)
        spec, (height, width, _) = remover.order(), self.check()
        training, held_out = self.split(spec.frames)
        _ = spec.codec.fingerprint  # fail here on an unreadable codec, so that no clip is blamed for it
        donors = [footage for footage in training if footage.kind != "background"]

        def versions(clips: Sequence[Footage], count: int) -> list[MaskVariant]:
            return [MaskVariant(c, n, (height, width), spec, self.masks, donors) for c in clips for n in range(count)]

        self.items, faults = self._cache_all(versions(training, self.versions), self.item)
        if not self.items:
            raise UserError(f"data.path: no clip can be used for training. {faults[0]}")
        remover.trains_on({item.kind for item in self.items})
        pairs, _ = self._cache_all(versions(held_out, 1), lambda v: v.cached(self.cache, v.pairs, None))
        if not pairs:
            log.warning("No clip is held out, so there will be no validation and no samples.")
        return TrainingSet(self.items, spec.window, regime.seed), ValidationSet(pairs)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"clips": seed_of(*(item.conditions.path.name for item in self.items))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if state_dict["clips"] != self.state_dict()["clips"]:
            log.warning("The clips or masks have changed since the checkpoint; training goes on with the new ones.")
