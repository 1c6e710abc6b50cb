"""The pictures of Wan's 14B image-to-video models, which come as further input channels."""

import torch
from torch import Tensor

from lightning_video.backbones.codec import FrozenCodec
from lightning_video.backbones.image_encoder import FrozenImageEncoder
from lightning_video.backbones.pictures import FirstFrame

MASK_CHANNELS = 4  # one for each pixel frame of a latent frame


class MaskedClip(FirstFrame):
    """Encodes pictures as a mask of the given frames, and the latents of a clip that is grey in all others."""

    required = True

    def __init__(self, codec: FrozenCodec, image_encoder: FrozenImageEncoder | None, needs_last: bool) -> None:
        super().__init__(codec)
        self.image_encoder = image_encoder
        self.last = "required" if needs_last else "refused" if image_encoder else "optional"

    def latents(self, first: Tensor, last: Tensor | None, frames: int) -> Tensor:
        clip = first.new_zeros(len(first), 3, frames, *first.shape[2:])
        clip[:, :, 0] = first
        if last is not None:
            clip[:, :, -1] = last
        latents = self.codec.encode(clip, None)
        mask = latents.new_zeros(len(latents), MASK_CHANNELS, *latents.shape[2:])
        mask[:, -1, -1] = last is not None
        mask[:, :, 0] = 1
        return torch.cat([mask, latents], 1)
