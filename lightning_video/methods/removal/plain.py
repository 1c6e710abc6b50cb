"""Clips and pictures with holes, from a loader that is not ours."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.data import default_collate

from lightning_video.core.batches import ClipFormat
from lightning_video.core.errors import UserError
from lightning_video.datasets.plain import VIDEO, Plain, Row, as_frames, as_pixels, as_tensor
from lightning_video.datasets.plain_clips import PassingCache, check_length
from lightning_video.methods.removal.image.data import StillBatch, StillData
from lightning_video.methods.removal.image.folder import GREY
from lightning_video.methods.removal.video.data import (
    Footage,
    MaskedClipData,
    MaskVariant,
    Remover,
    Shot,
    TrainingSet,
    ValidationSet,
)
from lightning_video.methods.removal.video.holes import MovingMasks


def _mask_for(source: Tensor, value: Any) -> Tensor:
    if (mask := as_tensor(value, "mask")).shape != source.shape[:-1]:
        raise UserError(f"a mask is {list(mask.shape)}, and what it marks is {list(source.shape[:-1])}")
    if not ((mask == 0) | (mask == 1) | (mask == 255)).all():
        raise UserError("a mask has values other than 0 and 1, or 0 and 255")
    return mask > 0


def _check_target(source: Tensor, target: Tensor) -> Tensor:
    if target.shape != source.shape:
        raise UserError(f"a target is {list(target.shape)}, and its source is {list(source.shape)}")
    return target


class _Given(NamedTuple):
    name: str
    key: str  # which seeds its holes
    row: Row

    @property
    def kind(self) -> str:
        return "paired" if "target" in self.row else "background"

    def shots(self, frames: int) -> Iterator[Shot]:
        source, mask = self.row["video"], self.row.get("mask")
        target = self.row["target" if "target" in self.row else "video"]
        check_length(source, frames)
        for start in range(0, len(source) - frames + 1, frames):
            own = slice(start, start + frames)
            yield Shot(source[own], target[own], None if mask is None else mask[own])


class PlainMaskedClips(Plain, MaskedClipData):
    optional = ("mask", "target", "fps")
    form = (
        "(frames, captions), or a mapping with video and, if you have them, mask [B, T, H, W] and target, where the "
        f"frames are {VIDEO}"
    )

    def read(self, row: Row) -> Row:
        row = super().read(row)
        if "mask" in row:
            row["mask"] = _mask_for(row["video"], row["mask"])
        if "target" in row:
            if "mask" not in row:
                raise UserError("a target needs the mask of what it lacks")
            row["target"] = _check_target(row["video"], as_frames(row["target"], "target", self.rate_of(row)))
        return row

    def begin(self, row: Row) -> None:
        self.masks, self.cache, self._first = MovingMasks(), PassingCache(), row

    def check(self) -> ClipFormat:
        height, width = self._first["video"].shape[1:3]
        return ClipFormat(height, width, self.fps)

    def footage(self) -> Sequence[Footage]:
        return [_Given("the first sample", "", self._first)]

    def setup(self, stage: str) -> None:
        self._spec = cast(Remover, self.regime).order()

    def build_batch(self, rows: list[Row], sample_indices: list[int], training: bool) -> Any:
        spec, seed, variants = self._spec, self.regime.seed, []
        for row, index in zip(rows, sample_indices, strict=True):
            given = _Given(f"sample {index}", repr((seed, training, index)), row)
            variants.append(MaskVariant(given, index % 2 * training, self.check()[:2], spec, self.masks, []))
        if training:
            sets = (TrainingSet([self.item(variant)], spec.window, seed) for variant in variants)
            return default_collate([samples[index] for samples, index in zip(sets, sample_indices, strict=True)])
        pairs = ValidationSet([variant.cached(self.cache, variant.pairs, None) for variant in variants])
        return default_collate([pairs[index] for index in range(len(pairs))])


class PlainStills(Plain, StillData):
    keys = ("image", "mask")
    optional = ("target",)
    form = (
        "(images, masks), or a mapping with image, mask and, if you have it, target. Pictures are square, of one "
        "size, and uint8 [B, H, W, 3]; masks are [B, H, W], and true in the hole"
    )
    has_foreground = False
    size = 0

    def read(self, row: Row) -> Row:
        image = as_pixels(row.get("image"), "image", 3)
        if image.shape[:2] != (side := self.size or len(image), side):
            raise UserError(f"an image is {image.shape[0]}x{image.shape[1]}, not {side}x{side}")
        target = {"target": _check_target(image, as_pixels(row["target"], "target", 3))} if "target" in row else {}
        return {"image": image, "mask": _mask_for(image, row.get("mask")), **target}

    def begin(self, row: Row) -> None:
        self.size = len(row["image"])

    def check(self) -> ClipFormat:
        return ClipFormat(self.size, self.size, self.fps)

    def build_batch(self, rows: list[Row], sample_indices: list[int], training: bool) -> StillBatch:
        """Without a target there is no object to remove, so a held-out source has a grey hole in its place."""
        targets, masks = [row["target" if "target" in row else "image"] for row in rows], [row["mask"] for row in rows]
        sources = [
            row["image"] if training or "target" in row else row["image"].masked_fill(row["mask"][..., None], GREY)
            for row in rows
        ]
        no = torch.zeros(len(rows), dtype=torch.bool)
        return StillBatch(torch.stack(sources), torch.stack(targets), torch.stack(masks), no, no, no)
