"""A frozen codec for single pictures: diffusers' `AutoencoderKL`, or a Wan VAE on one frame."""

import hashlib
from functools import cached_property, partial
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d
from torch import Tensor
from torch.nn import functional as F

from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.codec import PIXELS_AT_ONCE, Codec, FrozenCodec
from lightning_video.backbones.stored import open_weights, read_config
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError

_PART = "still_vae"


def _on_first_frame(layer: Any, x: Tensor, cache_x: None = None) -> Tensor:
    """Run a causal convolution on one frame in 2D. Only zeros precede it, so the kernel's last slice suffices."""
    side = layer.kernel_size[1:]
    padding = side[0] // 2, side[1] // 2
    return F.conv2d(x.squeeze(2), layer.weight[:, :, -1], layer.bias, layer.stride[1:], padding)[:, :, None]


class StillCodec:
    """Maps pictures `[B, 3, H, W]` to normalised latents `[B, C, h, w]` and back, in fp32. It loads on first use."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec

    @cached_property
    def config(self) -> dict[str, Any]:
        return Stock(read_config(self.codec.weights, "vae"), _PART).config()

    @property
    def _is_wan(self) -> bool:
        return "z_dim" in self.config

    @property
    def stride(self) -> int:
        config = self.config
        return int(config["scale_factor_spatial"] if self._is_wan else 2 ** (len(config["block_out_channels"]) - 1))

    @property
    def channels(self) -> int:
        return int(self.config["z_dim" if self._is_wan else "latent_channels"])

    @cached_property
    def fingerprint(self) -> str:
        if self._is_wan:
            return FrozenCodec(self.codec).fingerprint
        weights = open_weights(self.codec.weights, "vae").fingerprint()
        statistics = (self.config["shift_factor"], self.config["scaling_factor"])
        return hashlib.sha256(repr((weights, statistics)).encode()).hexdigest()[:16]

    def stock(self) -> Any:
        return Stock(self.config, _PART).filled(open_weights(self.codec.weights, "vae").tensors)

    @cached_property
    def _vae(self) -> Any:
        vae = self.stock()
        for layer in vae.modules():
            if isinstance(layer, WanCausalConv3d):
                layer.forward = partial(_on_first_frame, layer)
        return vae

    def _statistics(self, like: Tensor) -> tuple[Tensor, Tensor]:
        config = self.config
        if self._is_wan:
            mean, std = config["latents_mean"], config["latents_std"]
        else:
            mean, std = config["shift_factor"] or 0.0, 1 / config["scaling_factor"]
        return like.new_tensor(mean).view(-1, 1, 1), like.new_tensor(std).view(-1, 1, 1)

    def _parts(self, x: Tensor, pixels_each: int) -> list[Tensor]:
        parts = x.float().split(max(PIXELS_AT_ONCE // pixels_each, 1))
        return [part[:, :, None] if self._is_wan else part for part in parts]

    @torch.no_grad()
    def encode(self, pixels: Tensor, draws: Draws) -> Tensor:
        """Encode pictures to a normalised sample of the posterior."""
        vae = self._vae.to(pixels.device)
        with torch.autocast(pixels.device.type, enabled=False):
            parts = [vae.encode(part).latent_dist for part in self._parts(pixels, pixels[0, 0].numel())]
        centre, spread = torch.cat([p.mean for p in parts]), torch.cat([p.std for p in parts])
        latents = centre + spread * draws.like(centre)
        if not latents.isfinite().all():
            raise UserError(f"codec.weights: {self.codec.weights} gives latents that are not finite; give a sound VAE")
        mean, std = self._statistics(latents)
        return ((latents[:, :, 0] if self._is_wan else latents) - mean) / std

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        vae, (mean, std) = self._vae.to(latents.device), self._statistics(latents)
        with torch.autocast(latents.device.type, enabled=False):
            parts = self._parts(latents * std + mean, latents[0, 0].numel() * self.stride**2)
            pixels = torch.cat([vae.decode(part).sample for part in parts])
        return pixels[:, :, 0] if self._is_wan else pixels
