"""For each kind of data, batches of the largest shape that it gives a regime. Nothing is encoded."""

import itertools
from functools import singledispatch
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import default_collate

from lightning_video.backbones.base import backbone_of
from lightning_video.backbones.codec import pixel_frames
from lightning_video.core.batches import Chunk, ClipBatch, DataSpec, History, LatentBatch, Picture, Text, Window
from lightning_video.core.errors import UserError, about
from lightning_video.datasets.base import RegimeData
from lightning_video.datasets.buckets import largest
from lightning_video.datasets.clips import ClipData, Splits
from lightning_video.methods.distill.base import MIN_COMPARED_SAMPLES
from lightning_video.methods.ldr.data import PhysicsData
from lightning_video.methods.ldr.phyworld import PhysicsBatch, truth_of
from lightning_video.methods.perceiver.data.mix import Batches, TaskData
from lightning_video.methods.perceiver.data.order import MicroBatch, StepPlan
from lightning_video.methods.removal.image.data import StillBatch, StillData
from lightning_video.methods.removal.video.data import SCORED_CHUNKS, MaskedClipData, PairBatch, RemovalBatch
from lightning_video.methods.removal.video.holes import MASK_CHANNELS
from lightning_video.methods.tokens.base import TokenStage
from lightning_video.methods.tokens.data import TokenBatch, TokenRows
from lightning_video.regimes import LDRRegime, Regime, RemovalRegime

_WHERE = torch.tensor(0), torch.tensor(True)  # `sample_index` and `valid`


class Examples(NamedTuple):
    training: list[Any]  # each holds a whole step
    validation: list[Any]
    unvalidated: str | None = None  # why there are none for validation


def _batch(sample: Any, size: int) -> Any:
    return default_collate([sample] * size)._replace(sample_index=torch.arange(size))


def _batches(data: RegimeData, regime: Regime, training: Any, validation: Any) -> Examples:
    return Examples(
        [_batch(training, data.batch_size * regime.accumulate)], [_batch(validation, data.validation_batch_size)]
    )


@singledispatch
def examples(data: Any, regime: Regime) -> Examples:
    """Return example batches for `data`. It and `regime` are the estimate's own copies, so they may be changed."""
    raise UserError(f"the shapes of {type(data).__name__}'s batches are not known before they are read")


def _chunk(window: Window, channels: int, height: int, width: int) -> Chunk:
    """Make one sample's chunk, with a full history."""
    latents, history = window.cut(
        torch.ones(1, channels, (window.reach + 1) * window.chunk, height, width), window.reach
    )
    return Chunk(latents[0], History(*(part[0] for part in history)))


def _pictures(*shape: int) -> tuple[Tensor, Tensor, Tensor]:
    """Make a placeholder source, target and mask."""
    picture = torch.empty(*shape, 3, dtype=torch.uint8)
    return picture, picture, torch.ones(shape, dtype=torch.bool)


@examples.register(TokenRows)
def _rows(data: RegimeData, regime: TokenStage) -> Examples:
    """Make token rows whose text has the full length."""
    form = regime.row_format()
    word = next(token for token in itertools.count(form.codes) if token not in (form.pad, form.sep, form.boi))
    row = F.pad(torch.full((form.text_length,), word), (0, form.width - form.text_length))
    batch = _batch(TokenBatch(row, torch.empty(0), *_WHERE), data.batch_size * regime.accumulate)
    return Examples([batch], [], "it samples one token after another")


@examples.register
def _tasks(data: TaskData, regime: Regime) -> Examples:
    """Read the first real batch of each task, since only the texts themselves give their lengths."""
    batches, found = Batches(data.trained, data.items, data.size, regime.seed), []
    for index, (name, task) in enumerate(data.trained.items()):
        turn = MicroBatch(index, range(task.batch_size or data.batch_size), (index,))
        with about(f"data.tasks.{name}"):
            batch = batches[StepPlan([turn], range(data.batch_size * regime.accumulate), training=True)]
        found.append(batch._replace(parts=batch.parts * regime.accumulate))
    return Examples(found, [], "it decodes captions word by word")


def _clip_sample(regime: Regime, needs: DataSpec, frames: int, height: int, width: int) -> Any:
    caption: Any = "a caption"
    if needs.encoding is None:
        return ClipBatch(torch.zeros(3, frames, height, width), *_WHERE, caption)
    codec, text, window, chunks_per_sample, *_ = needs.encoding
    latents, history = _chunk(window, codec.channels, height // codec.stride, width // codec.stride)
    chunk = Chunk(latents[:, : 1 + (frames - 1) // needs.time_stride], history)
    if picture := backbone_of(regime.config_of(regime.main_role)).example_picture(chunk.latents[None]):
        chunk = chunk._replace(history=Picture(*(part[0] for part in picture)))
    rows = Text(torch.ones(text.length, text.width), text.length)  # as long as a caption may be
    return LatentBatch([chunk] * chunks_per_sample, rows, rows, caption, *_WHERE)


@examples.register
def _clips(data: ClipData, regime: Regime) -> Examples:
    needs = regime.needs(data)
    data.splits = Splits([], [cast(Any, None)] * MIN_COMPARED_SAMPLES)  # a regime may ask how many are held out
    if needs.builder is not None:
        return _rows(data, cast(TokenStage, regime))
    samples = [_clip_sample(regime, needs, *shape) for shape in largest(data.shapes(needs))]
    each = [_batches(data, regime, sample, sample) for sample in samples]
    return Examples([found.training[0] for found in each], [found.validation[0] for found in each])


@examples.register
def _masked_clips(data: MaskedClipData, regime: RemovalRegime) -> Examples:
    (height, width, _), codec, window = regime.clip_format, regime.codec, regime.window
    chunk = _chunk(window, codec.channels, height // codec.stride, width // codec.stride)
    condition = torch.ones(MASK_CHANNELS + codec.channels, *chunk.latents.shape[1:])
    pair = PairBatch(*_pictures(SCORED_CHUNKS * pixel_frames(window.chunk), height, width), *_WHERE)
    return _batches(data, regime, RemovalBatch(chunk, condition, torch.tensor(False), *_WHERE), pair)


@examples.register
def _stills(data: StillData, regime: Regime) -> Examples:
    sample = StillBatch(*_pictures(*regime.clip_format[:2]), torch.tensor(False), *_WHERE)
    return _batches(data, regime, sample, sample)


@examples.register
def _physics(data: PhysicsData, regime: LDRRegime) -> Examples:
    truth = truth_of("uniform", [1.0, 1.0], torch.ones(regime.length, 2))
    sample = PhysicsBatch(_pictures(regime.length, data.size, data.size)[0], truth, torch.tensor(True), *_WHERE)
    return _batches(data, regime, sample, sample)
