"""The batch types, and the `DataSpec` with which a regime asks for them. Video is `[B, C, T, H, W]`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data._utils.collate import default_collate_fn_map

from lightning_video.core.draws import Draws


class Text(NamedTuple):
    """Encoded captions. `used` is kept on the host, since reading it from a GPU would wait for that device."""

    rows: Tensor  # [B, tokens, width], zero past each caption's end
    used: int  # every sample is zero from this row on

    @classmethod
    def padded(cls, rows: Tensor, length: int) -> "Text":
        """Pad CPU rows `[..., tokens, width]` to `length`. They may already end in some padding."""
        rows = F.pad(rows, (0, 0, 0, length - rows.shape[-2]))
        filled = rows.any(-1).view(-1, length).any(0)
        return cls(rows, int((filled * torch.arange(1, length + 1)).max()))

    @classmethod
    def cat(cls, texts: Sequence["Text"]) -> "Text":
        return cls(torch.cat([text.rows for text in texts]), max(text.used for text in texts))

    def where(self, chosen: Tensor, other: "Text") -> "Text":
        """Take this text for the `chosen` samples, and `other` for the rest."""
        return Text(torch.where(chosen.view(-1, 1, 1), self.rows, other.rows), max(self.used, other.used))

    def on(self, device: torch.device | str) -> "Text":
        return Text(self.rows.to(device), self.used)

    def sliced(self, index: slice) -> "Text":
        return Text(self.rows[index], self.used)


# torch's documented way to extend default_collate, which would turn `used` into a tensor.
default_collate_fn_map[Text] = lambda texts, **_: Text.cat([Text(text.rows[None], text.used) for text in texts])


class History(NamedTuple):
    """The latent frames that a chunk is conditioned on: the anchor, then earlier frames, oldest first."""

    frames: Tensor  # [B, C, 1 + H, h, w]; absent frames are zero
    present: Tensor  # [B, 1 + H], bool


class Picture(NamedTuple):
    """The picture that an image-to-video model starts from, encoded as that model takes it."""

    latents: Tensor  # [B, C, T, h, w]: the first latent frame, or further input channels for every frame
    rows: Tensor  # [B, pictures, tokens, width] from an image encoder, or [B, 0]
    present: Tensor  # [B], bool: false for samples that are generated from text alone

    def covers(self, video: Tensor) -> Tensor:
        """Return a mask `[B, 1, T, 1, 1]` of where the picture replaces the first latent frame."""
        is_first = torch.arange(video.shape[2], device=video.device) == 0
        return (self.present[:, None] & is_first)[:, None, :, None, None]

    def placed(self, video: Tensor) -> Tensor:
        return torch.where(self.covers(video), self.latents.to(video), video)

    def timestep_of_tokens(self, timestep: Tensor, tokens: Tensor) -> Tensor:
        """Return per-token timesteps `[B, N]`, 0 on the picture's frame. `tokens` is `[B, T, rows, columns]`."""
        covered = self.covers(tokens[:, None])[:, 0].expand_as(tokens)
        return torch.where(covered.flatten(1), 0, timestep[:, None])


Lead = History | Picture  # what a chunk continues: earlier frames, or an image-to-video model's picture


class Chunk(NamedTuple):
    latents: Tensor  # [B, C, W, h, w], normalised; fewer frames with `DataSpec.allows_short_clips`
    history: Lead


class ClipBatch(NamedTuple):
    pixels: Tensor  # in [-1, 1]
    sample_index: Tensor  # [B]: each sample's index in the global batch, or in the validation set
    valid: Tensor  # [B], bool: false for the padding that gives every rank as many validation batches
    captions: Sequence[str] = ()


class LatentBatch(NamedTuple):
    chunks: Sequence[Chunk]  # chunks drawn independently from each sample's clip
    text: Text
    negative: Text  # the negative prompt
    captions: Sequence[str]
    sample_index: Tensor
    valid: Tensor
    masks: Sequence[Tensor] = ()  # each chunk's loss weights `[B, 1, T, h, w]`, if any clip of the data has a mask


def slice_batch(batch: Any, index: slice) -> Any:
    """Slice every field of a batch along the batch axis."""
    if isinstance(batch, Tensor):
        return batch[index]
    if hasattr(batch, "sliced"):
        return batch.sliced(index)
    if all(isinstance(value, str) for value in batch):
        return batch[index]
    parts = [slice_batch(value, index) for value in batch]
    return batch._make(parts) if hasattr(batch, "_make") else parts


class ClipFormat(NamedTuple):
    """The size and rate that a model is trained at, and so generates at."""

    height: int
    width: int
    fps: float


class Encoder(Protocol):
    """Encodes chunks of pixels into tensors for the cache."""

    @property
    def fingerprint(self) -> str: ...
    def encode(self, pixels: Tensor, draws: Draws) -> Tensor: ...


class ChunkEncoder(Encoder, Protocol):
    @property
    def channels(self) -> int: ...
    @property
    def stride(self) -> int: ...


class PictureEncoder(Protocol):
    required: bool  # whether the model cannot do without a picture
    last: Literal["refused", "optional", "required"]  # a second picture, on which the video ends

    @property
    def parts(self) -> Sequence[Encoder]:
        """The encoders of a `Picture`'s latents and, if it has any, of its rows."""


class CaptionEncoder(Protocol):
    length: int
    negative: str
    prefix: str

    @property
    def fingerprint(self) -> str: ...
    @property
    def width(self) -> int: ...
    @property
    def is_rounded(self) -> bool: ...
    def encode(self, caption: str) -> tuple[Tensor, int]: ...
    def unload(self) -> None: ...


class Window(Protocol):
    @property
    def reach(self) -> int: ...
    @property
    def chunk(self) -> int: ...
    def cut(self, latents: Tensor, chunk: int) -> Chunk: ...


class Encoding(NamedTuple):
    """The encoders and settings that turn clips into a `LatentBatch`."""

    codec: ChunkEncoder
    text: CaptionEncoder
    window: Window
    chunks_per_sample: int
    ready: Callable[[torch.device], None] = lambda device: None  # checks and places the encoders, before their use
    dropped: str | None = None  # the `negative` of training batches, if it is not the negative prompt
    pictures: PictureEncoder | None = None  # for an image-to-video model


class BatchBuilder(Protocol):
    """Makes batches of a regime's own kind from encoded clips, and the files that `prepare` writes of them."""

    @property
    def codec(self) -> ChunkEncoder: ...
    @property
    def ready(self) -> Callable[[torch.device], None]: ...
    @property
    def with_pixels(self) -> bool: ...
    def samples(self, items: Any, order: Any) -> Any: ...
    def check(self, folder: Path) -> None: ...
    def write(self, folder: Path, splits: Any) -> None: ...


class DataSpec(NamedTuple):
    """The frames and encoders that a regime needs from its data module."""

    frames: int  # pixel frames in a chunk
    encoding: Encoding | None = None  # None asks for a `ClipBatch`
    allows_short_clips: bool = False  # whether a chunk may have fewer frames, or a smaller size, than asked for
    builder: BatchBuilder | None = None  # in place of `encoding`
    history: bool = True  # whether a sample reaches over several chunks, which must then follow one another
    time_stride: int = 4  # a shorter chunk has a multiple of this many frames, and one more
    takes_masks: bool = False  # whether a clip's mask weights its loss
    takes_small_sets_whole: bool = False  # whether a few clips are all trained on by default, and scored as such

    @property
    def pictures(self) -> PictureEncoder | None:
        return self.encoding.pictures if self.encoding else None

    @property
    def codec(self) -> ChunkEncoder | None:
        return encoder.codec if (encoder := self.encoding or self.builder) else None
