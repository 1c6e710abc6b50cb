"""Encoding the conditioning picture of an image-to-video model. Pictures are `[B, 3, H, W]` in [-1, 1]."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_video.backbones.codec import FrozenCodec
from lightning_video.backbones.image_encoder import FrozenImageEncoder
from lightning_video.core.batches import Picture
from lightning_video.core.draws import Draws


class _Part(NamedTuple):
    """The encoder of one field of a `Picture`, which the cache applies to a clip's chunks."""

    fingerprint: str
    of_chunks: Callable[[Tensor], Tensor]

    def encode(self, pixels: Tensor, draws: Draws) -> Tensor:
        return self.of_chunks(pixels)


class FirstFrame:
    """Encodes a picture as one latent frame, which replaces the video's first."""

    required = False
    last: Literal["refused", "optional", "required"] = "refused"
    image_encoder: FrozenImageEncoder | None = None

    def __init__(self, codec: FrozenCodec) -> None:
        self.codec = codec

    def latents(self, first: Tensor, last: Tensor | None, frames: int) -> Tensor:
        return self.codec.encode(first[:, :, None], None)

    def rows(self, first: Tensor, last: Tensor | None) -> Tensor:
        if self.image_encoder is None:
            return first.new_empty(len(first), 0)
        pictures = torch.stack([first] if last is None else [first, last], 1)
        return self.image_encoder.encode(pictures.flatten(0, 1)).unflatten(0, pictures.shape[:2])

    def encode(self, first: Tensor, last: Tensor | None, frames: int) -> Picture:
        """Encode the first and any last picture, for a video of `frames` frames."""
        latents = self.latents(first, last, frames)
        present = torch.full((len(first),), frames > 1, device=latents.device)
        return Picture(latents, self.rows(first, last).to(latents), present)

    def ends(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the first frame of chunks `[B, 3, T, H, W]`, and the last if the model requires it."""
        return pixels[:, :, 0], pixels[:, :, -1] if self.last == "required" else None

    @property
    def parts(self) -> list[_Part]:
        """The encoders of the latents and, with an image encoder, of its rows."""
        kind = f"{type(self).__name__} {self.last == 'required'}"
        parts = [_Part(f"{kind} {self.codec.fingerprint}", lambda x: self.latents(*self.ends(x), x.shape[2]))]
        if self.image_encoder is not None:
            encoder = self.image_encoder.fingerprint
            parts.append(_Part(f"{kind} rows {encoder}", lambda x: self.rows(*self.ends(x))))
        return parts
