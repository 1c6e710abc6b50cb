"""The data module behind video removal: it gives clips their holes, caches them, and serves the regime's batches."""

import contextlib
import itertools
import logging
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from lightning_video.core.batches import Chunk, ChunkEncoder, History, Window
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.cache import Cache, CacheError, Entry
from lightning_video.datasets.order import item_at
from lightning_video.methods.removal.paste import dilate, resized_mask, to_pixels
from lightning_video.methods.removal.video.holes import MovingMasks

SCORED_CHUNKS = 2  # of a held-out clip: the second shows the seam
LENT_FRAMES = 64  # the most masks that one clip lends another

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
    """The regime's order to its data."""

    frames: int  # in a chunk
    codec: ChunkEncoder
    conditioner: ChunkEncoder
    window: Window
    dilation: int  # an object's own mask grows by up to this
    overlap: int | None  # half the chunks begin with this many frames that have no hole
    sees_source: bool  # in paired rows


class Shot(NamedTuple):
    """Frames in the training shape, but of any size."""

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
        """One or more runs of this many frames. The remainder is dropped."""


class Version(NamedTuple):
    """One of a clip's fixed set of holes. Every second one is mirrored."""

    footage: Footage
    number: int
    size: tuple[int, int]
    order: RemovalDataSpec
    masks: MovingMasks
    lenders: Sequence[Footage]

    def _plan(self) -> tuple[random.Random, Footage | None]:
        rng = random.Random(seed_of(self.footage.key, self.number))
        lender = rng.choice(self.lenders) if self.lenders and rng.random() < self.masks.borrowed else None
        return rng, lender if self.footage.kind == "background" and lender != self.footage else None

    def _drawn(self, rng: random.Random, lender: Footage | None) -> Iterator[Tensor]:
        lent: list[Tensor] = []
        if lender is not None:
            with contextlib.suppress(UserError):  # it is reported under its own name
                masks = (resized_mask(shot.mask, *self.size) for shot in lender.shots(1) if shot.mask is not None)
                lent = list(itertools.islice((mask[0] for mask in masks if mask.any()), LENT_FRAMES))
        return self.masks.moved(lent, rng) if lent else self.masks.draw(*self.size, rng)

    def _mirrored(self, pixels: Tensor) -> Tensor:
        return pixels.flip(-1) if self.number % 2 else pixels

    def _holed(self, frames: int) -> Iterator[tuple[Shot, Tensor]]:
        """Each shot with its holes at the training size. A background row's own mask serves half the time."""
        rng, lender = self._plan()
        own, drawn = self.footage.kind != "background" or rng.random() < 0.5, None
        for shot in self.footage.shots(frames):
            if own and shot.mask is not None:
                yield shot, resized_mask(shot.mask, *self.size)
            else:
                drawn = drawn or self._drawn(rng, lender)
                yield shot._replace(mask=None), torch.stack(list(itertools.islice(drawn, frames)))

    def targets(self, frames: int) -> Iterator[Tensor]:
        return (self._mirrored(to_pixels(shot.target, *self.size)) for shot in self.footage.shots(frames))

    def conditions(self, frames: int) -> Iterator[Tensor]:
        order, rng = self.order, random.Random(seed_of(self.footage.key, self.number, "conditions"))
        reach, hides = rng.randint(0, order.dilation), not (order.sees_source and self.footage.kind == "paired")
        for shot, holes in self._holed(frames):
            holes = holes if shot.mask is None else dilate(holes, 2 * reach + 1)
            pixels = to_pixels(shot.source, *self.size, shot.mask if hides else None).masked_fill(holes & hides, 0)
            if order.overlap is not None and rng.random() < 0.5:
                pixels[:, : order.overlap] = to_pixels(shot.target[: order.overlap], *self.size)
                holes = holes & (torch.arange(frames) >= order.overlap).view(-1, 1, 1)
            yield self._mirrored(torch.cat([pixels, holes[None]]))

    def pairs(self, frames: int) -> Iterator[Tensor]:
        """Source, target and mask, for scoring. A clip without a pair gets its holes painted in as the object."""
        paint = torch.rand(3, 1, 1, 1, generator=torch.Generator().manual_seed(seed_of(self.footage.key))).round()
        for shot, holes in itertools.islice(self._holed(frames), SCORED_CHUNKS):
            source, target = (to_pixels(each, *self.size) for each in shot[:2])
            if self.footage.kind != "paired":
                source = torch.where(holes, 2 * paint - 1, target)
            yield torch.cat([source, target, 2.0 * holes[None] - 1])

    def cached(self, cache: Cache, chunks: Callable[[int], Iterator[Tensor]], codec: ChunkEncoder | None) -> Entry:
        key: tuple[Any, ...] = (chunks.__name__, self.footage.key, self.size, self.number % 2)
        if chunks.__name__ != "targets":
            order, (_, lender) = self.order, self._plan()
            drawn = self.masks.fingerprint if self.footage.kind == "background" else None
            key += (self.number, drawn, lender and lender.key, order.dilation, order.overlap, order.sees_source)
        return cache.clip(_Chunks(self.footage.name, "", repr(key), chunks), self.order.frames, codec)


class _Chunks(NamedTuple):
    name: str
    caption: str
    key: str
    chunks: Any


class _Item(NamedTuple):
    targets: Entry
    conditions: Entry
    kind: str


class _Training(Dataset[RemovalBatch]):
    def __init__(self, items: list[_Item], window: Window, seed: int) -> None:
        self.items, self.window, self.seed = items, window, seed

    def __getitem__(self, place: int) -> RemovalBatch:
        item = self.items[item_at(place, len(self.items), self.seed)]
        index = random.Random(seed_of(self.seed, "chunk", place)).randrange(item.targets.length)
        wanted = dict.fromkeys([0, *range(max(index - self.window.reach, 0), index + 1)])  # 0 holds the anchor
        joined = torch.cat([item.targets.read(chunk) for chunk in wanted], 1)
        latents, history = self.window.cut(joined[None], len(wanted) - 1)
        chunk = Chunk(latents[0], History(history.frames[0], history.present[0]))
        flags = map(torch.tensor, (item.kind == "foreground", place, True))
        return RemovalBatch(chunk, item.conditions.read(index), *flags)


class _Validation(Dataset[PairBatch]):
    def __init__(self, entries: list[Entry]) -> None:
        self.entries, self.chunks = entries, min((entry.length for entry in entries), default=0)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, place: int) -> PairBatch:
        planes = self.entries[place % len(self)].read(slice(0, self.chunks)).transpose(0, 1).flatten(1, 2)
        source, target = (part.movedim(0, -1) for part in planes[:6].split(3))
        return PairBatch(source, target, planes[6] > 0, torch.tensor(place), torch.tensor(place < len(self)))


class MaskedClipData(RegimeData):
    """Subclasses say what the clips are. Each is encoded once for each of a fixed set of holes."""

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
        """Nothing is decoded yet."""
        raise NotImplementedError

    def split(self, frames: int) -> tuple[Sequence[Footage], Sequence[Footage]]:
        """For training, and held out, in chunks of this many frames."""
        raise NotImplementedError

    def _stored(self, versions: list[Version], store: Callable[[Version], T]) -> tuple[list[T], list[str]]:
        """What could be stored, and why the rest could not."""
        trainer, stored, faults = self.trainer, [], {}
        if trainer is not None and trainer.world_size > 1:  # each rank encodes a share, and then all find the rest
            for version in versions[trainer.global_rank :: trainer.world_size]:
                with contextlib.suppress(UserError):
                    store(version)
            trainer.strategy.barrier()
        for version in tqdm(versions, "Encoding clips and holes", unit="clip", delay=2, mininterval=1, leave=False):
            try:
                stored += [] if version.footage.name in faults else [store(version)]
            except CacheError:
                raise
            except UserError as error:
                faults[version.footage.name] = f"{version.footage.name}: {error}"
                log.warning("Skipped %s: %s", version.footage.name, error)
        return stored, list(faults.values())

    def datasets(self, regime: Any) -> tuple[_Training, _Validation]:
        order, (height, width, _) = regime.order(), self.check()
        training, held_out = self.split(order.frames)
        _ = order.codec.fingerprint  # a codec that cannot be read is no fault of a clip's
        lenders = [footage for footage in training if footage.kind != "background"]

        def versions(clips: Sequence[Footage], count: int) -> list[Version]:
            return [Version(c, n, (height, width), order, self.masks, lenders) for c in clips for n in range(count)]

        def item(version: Version) -> _Item:
            conditions = version.cached(self.cache, version.conditions, order.conditioner)
            targets = version.cached(self.cache, version.targets, order.codec)
            return _Item(targets, conditions, version.footage.kind)

        self.items, faults = self._stored(versions(training, self.versions), item)
        if not self.items:
            raise UserError(f"data.path: no clip can be used for training. {faults[0]}")
        regime.trains_on({item.kind for item in self.items})
        pairs, _ = self._stored(versions(held_out, 1), lambda version: version.cached(self.cache, version.pairs, None))
        if not pairs:
            log.warning("No clip is held out, so there will be no validation and no samples.")
        return _Training(self.items, order.window, regime.seed), _Validation(pairs)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"clips": seed_of(*(item.conditions.path.name for item in self.items))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if state_dict["clips"] != self.state_dict()["clips"]:
            log.warning("The clips or masks have changed since the checkpoint; training goes on with the new ones.")
