"""LTX-2's video VAE."""

from typing import Any

import torch
from torch import Tensor

from lightning_video.backbones.codec import VaeKind
from lightning_video.core.errors import UserError


class Ltx2Vae(VaeKind):
    def _ratio(self, name: str, patch: str) -> int:
        """Return a compression ratio, derived as the class does if the config has none."""
        return int(self.config[name] or self.config[patch] * 2 ** sum(self.config["spatio_temporal_scaling"]))

    @property
    def stride(self) -> int:
        return self._ratio("spatial_compression_ratio", "patch_size")

    @property
    def time_stride(self) -> int:
        return self._ratio("temporal_compression_ratio", "patch_size_t")

    @property
    def least_side(self) -> int:
        """Padding by reflection needs two latents along a side."""
        modes = [self.config[f"{half}_spatial_padding_mode"] for half in ("encoder", "decoder")]
        return self.stride * (2 if "reflect" in modes else 1)

    @property
    def channels(self) -> int:
        return int(self.config["latent_channels"])

    @property
    def normalisation(self) -> tuple[Any, ...]:
        """The scaling factor. The mean and standard deviation are buffers, and so belong to the weights."""
        return (self.config["scaling_factor"],)

    def statistics(self, vae: Any) -> tuple[Tensor, Tensor]:
        return vae.latents_mean, vae.latents_std / self.config["scaling_factor"]

    def _step(self, tile: int, side: int) -> int:
        """Choose a tile stride in whole latents that leaves no last tile of one latent, where reflection fails."""
        for step in range(tile * 3 // 4 // self.stride, 0, -1):
            if (side // self.stride - 1) % step:
                return step * self.stride
        raise UserError(f"codec.tile={tile} is too small to tile a side of {side} with this VAE; raise it")

    def tiling(self, tile: int, height: int, width: int) -> tuple[int | None, ...]:
        return tile, tile, None, self._step(tile, height), self._step(tile, width)

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        """Decode latents. A timestep-conditioned decoder gets a noise level of 0, as in the stock pipeline."""
        level = latents.new_zeros(len(latents)) if self.config["timestep_conditioning"] else None
        return torch.as_tensor(vae.decode(latents, level).sample)
