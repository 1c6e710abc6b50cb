"""LTX-2's video VAE."""

from typing import Any

import torch
from torch import Tensor

from lightning_video.backbones.codec import VaeKind
from lightning_video.core.errors import UserError


class Ltx2Vae(VaeKind):
    def _ratio(self, name: str, patch: str) -> int:
        """As the class derives it where its config has none."""
        return int(self.config[name] or self.config[patch] * 2 ** sum(self.config["spatio_temporal_scaling"]))

    @property
    def stride(self) -> int:
        return self._ratio("spatial_compression_ratio", "patch_size")

    @property
    def time_stride(self) -> int:
        return self._ratio("temporal_compression_ratio", "patch_size_t")

    @property
    def channels(self) -> int:
        return int(self.config["latent_channels"])

    @property
    def normalisation(self) -> tuple[Any, ...]:
        """The mean and the spread are buffers, and so belong to the weights."""
        return (self.config["scaling_factor"],)

    def statistics(self, vae: Any) -> tuple[Tensor, Tensor]:
        return vae.latents_mean, vae.latents_std / self.config["scaling_factor"]

    def _step(self, tile: int, side: int) -> int:
        """Tiles start at whole latents. A decoder that pads by reflection fails on a last tile of one latent."""
        for step in range(tile * 3 // 4 // self.stride, 0, -1):
            if (side // self.stride - 1) % step:
                return step * self.stride
        raise UserError(f"codec.tile={tile} is too small to tile a side of {side} with this VAE; raise it")

    def tiling(self, tile: int, height: int, width: int) -> tuple[int | None, ...]:
        return tile, tile, None, self._step(tile, height), self._step(tile, width)

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        """A decoder that takes a noise level is told that there is none, as the stock pipeline tells it."""
        level = latents.new_zeros(len(latents)) if self.config["timestep_conditioning"] else None
        return torch.as_tensor(vae.decode(latents, level).sample)
