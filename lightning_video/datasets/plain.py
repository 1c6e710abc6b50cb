"""Converting the batches of a user's own loader: reading their samples, and giving each its index in the run."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch
from lightning import Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler, default_collate

from lightning_video.core.errors import UserError, about
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.epochs import data_step
from lightning_video.datasets.learner import Learner, learner_of
from lightning_video.datasets.ranks import Replicas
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
    """Check and convert pixels to channels-last uint8. Hugging Face datasets widen bytes to int64."""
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


def _has_axes(value: Any, count: int) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim == count


def _are_pairs(batch: Sequence[Any]) -> bool:
    """Whether the batch is a list of (clip, caption) or (picture, mask) samples."""
    if not all(isinstance(each, list | tuple) and len(each) == 2 for each in batch):
        return False
    if len(batch) == 2 and all(isinstance(text, str) for each in batch for text in each):  # or two columns of two
        return os.path.lexists(batch[1][0]) and not os.path.lexists(batch[0][1])
    return all(isinstance(second, str) or _has_axes(second, 2) for _, second in batch)


def _entries(column: Any, key: str, stacked: bool) -> Any:
    if isinstance(column, Video) and column.times.ndim == 2:
        return list(map(Video, *column))
    if stacked and isinstance(column, list) and any(isinstance(each, Tensor) for each in column):
        raise UserError(f"each sample's {key} is a list, which the loader has mixed with the others'; stack it")
    return column


def _rows(batch: Any, keys: Sequence[str], optional: Sequence[str], stacked: bool) -> list[Row]:
    """Split columns, or a list of samples, into rows. `stacked` means that `default_collate` made the batch."""
    if isinstance(batch, Tensor | np.ndarray | Video):
        batch = {keys[0]: batch}
    if isinstance(batch, list | tuple) and batch:
        if all(isinstance(each, Mapping) for each in batch):
            return [{key: each[key] for key in (*keys, *optional) if key in each} for each in batch]
        if not stacked and _are_pairs(batch):
            return [dict(zip(keys, each, strict=True)) for each in batch]
        are_clips = not stacked and all(isinstance(each, Video) or _has_axes(each, 4) for each in batch)
        if are_clips or all(isinstance(each, bytes | str | os.PathLike) for each in batch):
            return [{keys[0]: each} for each in batch]
        if len(batch) <= len(keys):
            batch = dict(zip(keys, batch, strict=False))
    if not isinstance(batch, Mapping):
        raise UserError("it is neither a pair nor a mapping")
    columns = {key: _entries(batch[key], key, stacked) for key in (*keys, *optional) if key in batch}
    if keys[0] not in columns:
        raise UserError(f"it has no {keys[0]}")
    for key, column in columns.items():
        listed = isinstance(column, list | tuple) or getattr(column, "ndim", 0) > 0
        if not listed or len(column) != len(columns[keys[0]]) or not len(column):
            raise UserError(f"its {key} does not hold one entry for each sample")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


class Plain(RegimeData):
    """Stands in for a data module. The loader's first sample sets the size that later ones are resized to.

    A subclass is also of the kind of data that its regimes check, and supplies `begin` and `build_batch`.
    """

    keys: ClassVar[tuple[str, ...]] = ("video", "caption")  # a mapping's keys, in the order of a pair's items
    optional: ClassVar[tuple[str, ...]] = ("fps",)
    form: ClassVar[str] = f"(frames, captions), or a mapping with video and caption, where the frames are {VIDEO}"

    def __init__(self, trainer: Trainer, first: Any, loader: Any) -> None:
        RegimeData.__init__(self, 1, 1, 0)
        self.trainer, self.fps, self._seen = trainer, 0.0, 0
        rows = self.rows(first, loader)
        self.batch_size = self.validation_batch_size = self.step_size = len(rows)
        row = trainer.strategy.broadcast(rows[0])  # the ranks must build one network
        self.fps = self.rate_of(row)
        self.begin(row)

    @property
    def regime(self) -> Learner:
        return learner_of(self.trainer)

    def begin(self, row: Row) -> None:
        """Take the format that `check` returns from the first sample."""
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        """Prepare the encoders. It is called after the regime's check."""

    def build_batch(self, rows: list[Row], sample_indices: list[int], training: bool) -> Any:
        """Build the regime's own type of batch from `rows`, on the CPU."""
        raise NotImplementedError

    def rate_of(self, row: Row) -> float:
        if not (isinstance(fps := row.get("fps", self.fps or DEFAULT_FPS), Real | Tensor) and float(fps) > 0):
            raise UserError(f"fps is {fps!r}, not a number above 0")
        return float(fps)

    def read(self, row: Row) -> Row:
        """Return a sample with its values checked and decoded."""
        if not isinstance(row.get("caption", ""), str):
            raise UserError(f"a caption is {_sketch(row['caption'])}, not text")
        if isinstance(video := row.get("video"), Video) and len(video.times) > 1:
            row = {"fps": video.fps} | row
        fps = self.rate_of(row)
        if not 0.95 < fps / (self.fps or fps) < 1.05:
            raise UserError(f"a clip is at {fps:g} fps, and the first was at {self.fps:g}")
        return row | {"video": as_frames(video, "video", fps)}

    def rows(self, batch: Any, loader: Any) -> list[Row]:
        stacked = getattr(loader, "collate_fn", None) is default_collate
        try:
            return [self.read(row) for row in _rows(batch, self.keys, self.optional, stacked)]
        except UserError as error:
            name = type(self.regime).__name__
            raise UserError(f"{name} cannot use the batch {_sketch(batch)}: {error}. Give {self.form}") from None

    def converted(self, batch: Any, index: int | None) -> Any:
        """Convert a training batch, or the validation batch at `index`, and move it to the regime's device."""
        trainer = self.regime.trainer
        held_out = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        rows, count = self.rows(batch, trainer.train_dataloader if index is None else held_out), float("inf")
        if index is None:
            epoch = trainer.num_training_batches
            before = data_step(trainer, epoch if isinstance(epoch, int) else None) * self.step_size
        else:
            before = self._seen if index else 0
            self._seen = before + len(rows)
            if isinstance(sampler := getattr(held_out, "sampler", None), DistributedSampler):
                count = len(sampler.dataset)  # type: ignore[arg-type]  # it repeats some, to give every rank as many
        # The ranks take turns, as under Lightning's sampler, so a sample's noise is the same on any number of them.
        own, replicas = Replicas.of(trainer)
        sample_indices = [(before + n) * replicas + own for n in range(len(rows))]
        with about("data"), torch.no_grad(), torch.autocast("cpu", enabled=False):
            made = self.build_batch(rows, sample_indices, index is None)
        where = torch.tensor(sample_indices)
        made = made._replace(sample_index=where, valid=where < count)
        if replicas < trainer.world_size:  # a loader's random transforms differ between the ranks that share a sample
            made = cast(Any, trainer.strategy).of_replica(made)
        return self.transfer_batch_to_device(made, trainer.strategy.root_device, 0)
