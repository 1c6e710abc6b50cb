"""Batches from a loader that is not ours: reading their samples, and giving each its place in the run."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from lightning import Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from lightning_video.core.errors import UserError, about
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.epochs import data_step
from lightning_video.datasets.learner import Learner, learner_of
from lightning_video.media.video_in import DEFAULT_FPS, Video, frames_at

Row = dict[str, Any]
VIDEO = "uint8 [B, T, H, W, 3], or a list of clips, of video files or of their bytes"


def _sketch(value: Any, depth: int = 2) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    if depth and isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_sketch(each, depth - 1)}" for key, each in list(value.items())[:6]) + "}"
    if depth and isinstance(value, list | tuple):
        return "[" + ", ".join([_sketch(each, depth - 1) for each in value[:3]] + ["..."] * (len(value) > 3)) + "]"
    return type(value).__name__


def _decoded(file: bytes | str | os.PathLike[str], fps: float) -> np.ndarray:
    if not isinstance(file, bytes):
        return np.stack(list(frames_at(Path(file), fps)))
    with tempfile.NamedTemporaryFile(suffix=".mp4") as copy:  # the decoder finds the format by the content
        copy.write(file)
        copy.flush()
        return _decoded(copy.name, fps)


def as_tensor(value: Any, name: str) -> Tensor:
    if not isinstance(value, Tensor | np.ndarray):
        raise UserError(f"{name} is a {type(value).__name__}")
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value.cpu()


def as_pixels(value: Any, name: str, axes: int) -> Tensor:
    """uint8, with the colours last. Hugging Face datasets widen bytes to int64."""
    pixels = as_tensor(value, name)
    if pixels.is_floating_point() or pixels.ndim != axes or pixels.shape[-1] != 3 or not pixels.numel():
        raise UserError(f"a sample's {name} is {_sketch(pixels)}")
    if pixels.dtype != torch.uint8 and not torch.equal(pixels.byte().to(pixels.dtype), pixels):
        raise UserError(f"{name} has values outside 0 to 255")
    return pixels.byte()


def as_frames(value: Any, name: str, fps: float) -> Tensor:
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:  # as Hugging Face datasets hold a file
        value = value["bytes"] or value["path"]
    if isinstance(value, bytes | str | os.PathLike):
        value = _decoded(value, fps)
    return as_pixels(value.frames if isinstance(value, Video) else value, name, 4)


def _is_pair(sample: Any) -> bool:
    return isinstance(sample, list | tuple) and len(sample) == 2 and isinstance(sample[1], str)


def _rows(batch: Any, keys: Sequence[str], optional: Sequence[str]) -> list[Row]:
    """From columns, as `default_collate` makes them, or from a list of samples."""
    if isinstance(batch, Tensor):
        batch = [batch]
    if isinstance(batch, list | tuple) and batch:
        if all(isinstance(each, Mapping) for each in batch):
            return [{key: each[key] for key in (*keys, *optional) if key in each} for each in batch]
        if all(_is_pair(each) and not isinstance(each[0], str) for each in batch):
            return [dict(zip(keys, each, strict=False)) for each in batch]
        if len(batch) <= len(keys):
            batch = dict(zip(keys, batch, strict=False))
    if not isinstance(batch, Mapping):
        raise UserError("it is neither a pair nor a mapping")
    columns = {key: batch[key] for key in (*keys, *optional) if key in batch}
    if keys[0] not in columns:
        raise UserError(f"it has no {keys[0]}")
    for key, column in columns.items():
        listed = isinstance(column, list | tuple) or getattr(column, "ndim", 0) > 0
        if not listed or len(column) != len(columns[keys[0]]) or not len(column):
            raise UserError(f"its {key} does not hold one entry for each sample")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


class Plain(RegimeData):
    """Stands in for a data module. The loader's first sample tells the size, which later ones are brought to.

    A subclass is also of the kind of data that its regimes check, and supplies `begin` and `made`.
    """

    keys: ClassVar[tuple[str, ...]] = ("video", "caption")  # of a mapping, in the order that a pair has them
    optional: ClassVar[tuple[str, ...]] = ("fps",)
    form: ClassVar[str] = f"(frames, captions), or a mapping with video and caption, where the frames are {VIDEO}"

    def __init__(self, trainer: Trainer, first: Any) -> None:
        RegimeData.__init__(self, 1, 1, 0)
        self.trainer, self.fps, self._seen = trainer, 0.0, 0
        rows = self.rows(first)
        self.batch_size = self.validation_batch_size = self.step_size = len(rows)
        row = trainer.strategy.broadcast(rows[0])  # the ranks must build one network
        self.fps = self.rate_of(row)
        self.begin(row)

    @property
    def regime(self) -> Learner:
        return learner_of(self.trainer)

    def begin(self, row: Row) -> None:
        """Take from the first sample what `check` has to tell."""
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        """After the regime's check: get ready to encode."""

    def made(self, rows: list[Row], places: list[int], training: bool) -> Any:
        """The regime's own kind of batch, on the host."""
        raise NotImplementedError

    def rate_of(self, row: Row) -> float:
        if not (isinstance(fps := row.get("fps", self.fps or DEFAULT_FPS), Real | Tensor) and float(fps) > 0):
            raise UserError(f"fps is {fps!r}, not a number above 0")
        return float(fps)

    def read(self, row: Row) -> Row:
        """A sample with its values checked and decoded."""
        if not isinstance(row.get("caption", ""), str):
            raise UserError(f"a caption is {_sketch(row['caption'])}, not text")
        fps = self.rate_of(row)
        if not 0.95 < fps / (self.fps or fps) < 1.05:
            raise UserError(f"a clip is at {fps:g} fps, and the first was at {self.fps:g}")
        return row | {"video": as_frames(row.get("video"), "video", fps)}

    def rows(self, batch: Any) -> list[Row]:
        try:
            return [self.read(row) for row in _rows(batch, self.keys, self.optional)]
        except UserError as error:
            name = type(self.regime).__name__
            raise UserError(f"{name} cannot use the batch {_sketch(batch)}: {error}. Give {self.form}") from None

    def _count(self, trainer: Trainer) -> float:
        """Of the held-out samples. Lightning's sampler repeats some after them, to give every rank as many."""
        sampler = getattr(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders, "sampler", None)
        return len(sampler.dataset) if isinstance(sampler, DistributedSampler) else float("inf")  # type: ignore[arg-type]

    def converted(self, batch: Any, index: int | None) -> Any:
        """A training batch, or the validation batch at `index`, on the regime's device."""
        trainer, rows = self.regime.trainer, self.rows(batch)
        if index is None:
            epoch = trainer.num_training_batches
            before = data_step(trainer, epoch if isinstance(epoch, int) else None) * self.step_size
        else:
            before = self._seen if index else 0
            self._seen = before + len(rows)
        # The ranks take turns, as under Lightning's sampler, so a sample's noise is the same on any number of them.
        places = [(before + n) * trainer.world_size + trainer.global_rank for n in range(len(rows))]
        with about("data"), torch.no_grad(), torch.autocast("cpu", enabled=False):
            made = self.made(rows, places, index is None)
        where = torch.tensor(places)
        made = made._replace(
            sample_index=where, valid=where < (float("inf") if index is None else self._count(trainer))
        )
        return self.transfer_batch_to_device(made, trainer.strategy.root_device, 0)
