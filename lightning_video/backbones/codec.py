"""The sizes of diffusers' Wan VAE and VQ model, and any video VAE as a frozen codec between pixels and latents."""

import dataclasses
import hashlib
import types
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from lightning_video.backbones.architecture import NetworkSize, Stock
from lightning_video.backbones.base import NetworkKind, kind_of
from lightning_video.backbones.stored import open_weights, read_config
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Location, option

VQ, WAN_VAE = "VQModel", "AutoencoderKLWan"
TIME_STRIDE = 4  # of Wan's VAE
PIXELS_AT_ONCE = 2**21  # chunks are batched up to this many pixels
# The largest frame that is not tiled, in tiles' areas. Encoding takes about half the memory of decoding.
DECODED_WHOLE, ENCODED_WHOLE = 2, 4


def pixel_frames(latent_frames: int, time_stride: int = TIME_STRIDE) -> int:
    """Count the pixel frames of a chunk: one for the first latent frame, and `time_stride` for each later one."""
    return time_stride * (latent_frames - 1) + 1


@option
class WanVae(NetworkSize):
    """The size of an `AutoencoderKLWan`, under diffusers' names. The defaults are Wan 2.1's."""

    base_dim: Count = 96  # the width of the first level
    z_dim: Count = 16  # latent channels
    dim_mult: tuple[Count, ...] = (1, 2, 4, 4)  # a width for each level; each but the last halves the picture
    num_res_blocks: Count = 2  # in each level
    is_residual: bool = False  # the blocks of Wan 2.2's VAE
    patch_size: Count = 1  # pixels folded into channels before the first level

    def __post_init__(self) -> None:
        if len(self.dim_mult) < 3:
            raise UserError(f"dim_mult={list(self.dim_mult)} needs three or more levels, to halve time twice")

    def config(self) -> dict[str, Any]:
        halvings = len(self.dim_mult) - 1
        derived = {
            "_class_name": WAN_VAE,
            "temperal_downsample": [False] * (halvings - 2) + [True, True],
            "in_channels": 3 * self.patch_size**2,
            "out_channels": 3 * self.patch_size**2,
            "scale_factor_spatial": self.patch_size * 2**halvings,
            "latents_mean": [0.0] * self.z_dim,
            "latents_std": [1.0] * self.z_dim,
        }
        return Stock(dataclasses.asdict(self) | derived, "vae").config()


@option
class VqVae(NetworkSize):
    """The size of a `VQModel`, which turns each frame into a grid of codes. The names are diffusers'."""

    block_out_channels: tuple[Count, ...] = (128, 256, 256, 512)  # widths; each level but the last halves the picture
    layers_per_block: Count = 2  # residual blocks in a level
    latent_channels: Count = 4  # the width of a code's vector
    num_vq_embeddings: Count = 16384  # the number of codes
    norm_num_groups: Count = 32  # groups in each group norm; it must divide every width
    mid_block_add_attention: bool = True  # attention over the whole grid, at the narrowest level

    def __post_init__(self) -> None:
        if not self.block_out_channels or any(width % self.norm_num_groups for width in self.block_out_channels):
            raise UserError(
                f"block_out_channels={list(self.block_out_channels)} must be one or more multiples of "
                f"norm_num_groups={self.norm_num_groups}"
            )

    def config(self) -> dict[str, Any]:
        levels = len(self.block_out_channels)
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * levels, "up_block_types": ["UpDecoderBlock2D"] * levels}
        return Stock({"_class_name": VQ, **dataclasses.asdict(self), **blocks}, "vae").config()

    def build(self) -> nn.Module:
        vae: Any = super().build()
        # diffusers starts every code next to zero, where a few take all latents and the rest are never used.
        nn.init.uniform_(vae.quantize.embedding.weight, -0.5, 0.5)
        for name, parameter in vae.named_parameters():
            if ".conv2." in name:  # each residual block starts as the identity, which trains several times faster
                nn.init.zeros_(parameter)
        return cast(nn.Module, vae)


def stride_of(config: Mapping[str, Any]) -> int:
    """Return the VAE's spatial compression: pixels along each side of one latent or code."""
    if config["_class_name"] == VQ:
        return int(2 ** (len(config["block_out_channels"]) - 1))
    return VaeKind(config).stride


def _encode_or_quantise(vae: Any, pixels: Tensor | None = None, latents: Tensor | None = None, share: float = 1) -> Any:
    """Encode `pixels`, or decode `latents`, moved `share` of the way to their codes, to (frames, commitment loss)."""
    if latents is None:
        return vae.encode(pixels).latents
    quantised, commitment, _ = vae.quantize(latents)
    vectors = quantised + (1 - share) * (latents - quantised)
    return vae.decoder(vae.post_quant_conv(vectors), vectors if vae.config.norm_type == "spatial" else None), commitment


def _encode_or_decode(vae: Any, pixels: Tensor | None = None, latents: Tensor | None = None) -> Tensor:
    return torch.as_tensor(vae.decode(latents).sample if pixels is None else vae.encode(pixels).latent_dist.parameters)


class VaeKind(NetworkKind):
    """How a video VAE's latents relate to pixels. These are Wan's conventions; another VAE overrides its own."""

    @property
    def stride(self) -> int:
        return int(self.config["scale_factor_spatial"])

    @property
    def time_stride(self) -> int:
        return TIME_STRIDE

    @property
    def least_side(self) -> int:
        """The smallest height or width, in pixels, that it can encode and decode."""
        return self.stride

    @property
    def channels(self) -> int:
        return int(self.config["z_dim"])

    @property
    def normalisation(self) -> tuple[Any, ...]:
        """The values in the config that the latents depend on."""
        return self.config["latents_mean"], self.config["latents_std"]

    def statistics(self, vae: Any) -> tuple[Tensor, Tensor]:
        """Return each channel's mean and standard deviation. A transformer sees (latents - mean) / std."""
        return torch.tensor(self.config["latents_mean"]), torch.tensor(self.config["latents_std"])

    def tiling(self, tile: int, height: int, width: int) -> tuple[int | None, ...]:
        """Return the arguments of the VAE's `enable_tiling` for a frame of this size."""
        return tile, tile, tile * 3 // 4, tile * 3 // 4

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        return torch.as_tensor(vae.decode(latents).sample)

    def prepare(self, network: nn.Module, lean: bool) -> None:
        """Make `vae(pixels=...)` encode and `vae(latents=...)` decode: sharded weights are gathered only for a call."""
        forward = _encode_or_quantise if hasattr(network, "quantize") else _encode_or_decode
        network.forward = types.MethodType(forward, network)


@option
class Codec:
    """The frozen VAE that a transformer's latents belong to."""

    weights: Location = "starter:autoencoder"
    # A frame of more than twice this side squared is decoded in tiles of this side; null never tiles.
    tile: Annotated[int, Field(ge=64, multiple_of=64)] | None = 512


class FrozenCodec:
    """Runs a `Codec`, loading its weights on first use. Each chunk is encoded and decoded separately, in fp32."""

    def __init__(self, codec: Codec) -> None:
        self.source, self.tile = codec.weights, codec.tile
        self.device = torch.device("cpu")

    @cached_property
    def config(self) -> dict[str, Any]:
        config = Stock(read_config(self.source, "vae"), "vae").config()
        if config["_class_name"] == VQ:
            raise UserError(f"'{self.source}' is a frame tokenizer, but a Wan VAE is needed; give other weights")
        return config

    @cached_property
    def kind(self) -> VaeKind:
        return cast(VaeKind, kind_of(self.config))

    @property
    def stride(self) -> int:
        return self.kind.stride

    @property
    def time_stride(self) -> int:
        return self.kind.time_stride

    @property
    def channels(self) -> int:
        return self.kind.channels

    def pixel_frames(self, latent_frames: int) -> int:
        return pixel_frames(latent_frames, self.time_stride)

    @cached_property
    def fingerprint(self) -> str:
        weights = open_weights(self.source, "vae").fingerprint()
        return hashlib.sha256(repr((weights, self.kind.normalisation)).encode()).hexdigest()[:16]

    @cached_property
    def vae(self) -> Any:
        return Stock(self.config, "vae").filled(open_weights(self.source, "vae").tensors)

    def tiling(self, height: int, width: int, most: int = DECODED_WHOLE) -> tuple[int | None, ...] | None:
        """Return the arguments of `enable_tiling`, or None if the frame's area is at most that of `most` tiles."""
        if self.tile is None or height * width <= most * self.tile**2:
            return None
        return self.kind.tiling(self.tile, height, width)

    def _placed(self, tiling: tuple[int | None, ...] | None) -> Any:
        self.vae.enable_tiling(*tiling) if tiling else self.vae.disable_tiling()
        return self.vae.to(self.device)

    def _statistics(self) -> tuple[Tensor, Tensor]:
        mean, std = (each.to(self.device) for each in self.kind.statistics(self.vae))
        return mean.view(-1, 1, 1, 1), std.view(-1, 1, 1, 1)

    @torch.no_grad()
    def encode(self, pixels: Tensor, draws: Draws | None) -> Tensor:
        """Encode chunks to normalised latents: a sample of the posterior, or its mode if `draws` is None."""
        vae = self._placed(self.tiling(pixels.shape[3], pixels.shape[4], ENCODED_WHOLE))
        mean, std = self._statistics()
        with torch.autocast(self.device.type, enabled=False):
            parts = [vae.encode(part.to(self.device)).latent_dist for part in _batches(pixels, pixels[0, 0].numel())]
        centre, spread = torch.cat([p.mean for p in parts]), torch.cat([p.std for p in parts])
        return ((centre if draws is None else centre + spread * draws.like(centre).to(centre)) - mean) / std

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        height, width = (side * self.stride for side in latents.shape[-2:])
        vae, (mean, std) = self._placed(self.tiling(height, width)), self._statistics()
        pixels = latents[0, 0].numel() * self.time_stride * self.stride**2
        with torch.autocast(self.device.type, enabled=False):
            return torch.cat([self.kind.decode(vae, part.to(std) * std + mean) for part in _batches(latents, pixels)])


def _batches(x: Tensor, pixels_each: int) -> Sequence[Tensor]:
    return x.split(max(PIXELS_AT_ONCE // pixels_each, 1))
