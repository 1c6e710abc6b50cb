"""Denoisers of image latents that read a table of category tokens: Moebius's U-Net, or diffusers' stock one."""

import dataclasses
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Annotated, Any

import torch
from diffusers import ConfigMixin, ModelMixin, UNet2DConditionModel
from diffusers.configuration_utils import register_to_config
from diffusers.models.embeddings import TimestepEmbedding, Timesteps
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_video.backbones.architecture import NetworkSize, Stock
from lightning_video.backbones.unet_files import PART, with_tokens
from lightning_video.core.errors import UserError, suggestion
from lightning_video.core.option import Count, option
from lightning_video.methods.removal.image.lambda_layers import (
    CrossLambda,
    LambdaBlock,
    SelfLambda,
    Separable,
    SeparableResidual,
    under_conv,
)

Tokens = Annotated[int, Field(ge=2, multiple_of=2)]


class _TokenDenoiser(ModelMixin, ConfigMixin):
    """The first half of `embedding_layer` is the context for background, and the second for foreground."""

    _supports_gradient_checkpointing = True
    embedding_layer: nn.Embedding
    diff_model: Any
    output_layer: str  # the last weighted layer that mixes channels

    def blocks(self) -> dict[str, Any]:
        """The down, middle and up blocks in running order. A tap is the output of one."""
        kinds = (("down_blocks", True), ("mid_block", False), ("up_blocks", True))
        found: dict[str, Any] = {}
        for kind, listed in kinds:
            if (module := getattr(self.diff_model, kind, None)) is not None:
                found |= {f"{kind}.{i}": block for i, block in enumerate(module)} if listed else {kind: module}
        return found

    def tap_layer(self, tap: int) -> str:
        """The name of the last weighted layer before a tap."""
        name, block = list(self.blocks().items())[tap]
        for kind in ("downsamplers", "upsamplers"):
            if getattr(block, kind, None):
                return f"diff_model.{name}.{kind}.0.conv"
        last = len(block.resnets) - 1
        if len(getattr(block, "attentions", ())) > last and hasattr(block.attentions[last], "proj_out"):
            return f"diff_model.{name}.attentions.{last}.proj_out"
        return f"diff_model.{name}.resnets.{last}.conv2"

    def tap_shapes(self, side: int) -> list[tuple[int, int, int]]:
        """The shape of every tap, for square latents of this side."""
        widths: Sequence[int] = self.config.block_out_channels
        last = len(widths) - 1
        down = [(width, side >> min(level + 1, last)) for level, width in enumerate(widths)]
        up = [(width, side >> max(level - 1, 0)) for level, width in enumerate(widths)]
        taps = [*down, *down[-1:] * ("mid_block" in self.blocks()), *reversed(up)]
        return [(width, grid, grid) for width, grid in taps]

    def _denoise(self, sample: Tensor, timestep: Tensor, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(
        self, sample: Tensor, timestep: Tensor, foreground: Tensor, taps: Sequence[int] = ()
    ) -> tuple[Tensor, ...]:
        """The predicted noise, then each tap asked for. `foreground` is bool `[B]`, and timesteps run to 999."""
        half, seen = self.embedding_layer.num_embeddings // 2, {}
        tokens = self.embedding_layer(half * foreground[:, None] + torch.arange(half, device=sample.device))
        with ExitStack() as hooks:
            for tap in taps:

                def keep(block: nn.Module, inputs: Any, output: Any, tap: int = tap) -> None:
                    seen[tap] = output[0] if isinstance(output, tuple) else output

                hooks.enter_context(list(self.blocks().values())[tap].register_forward_hook(keep))
            return self._denoise(sample, timestep, tokens), *(seen[tap] for tap in taps)


class _Level(nn.Module):
    """Pairs of a residual and a lambda block. A down level appends to `skips`, and an up level pops from it."""

    gradient_checkpointing = False
    _gradient_checkpointing_func: Any

    def __init__(self, pairs: Sequence[tuple[nn.Module, nn.Module]], up: bool, resample: nn.Conv2d | None) -> None:
        super().__init__()
        self.up = up
        self.attentions = nn.ModuleList(attention for _, attention in pairs)
        self.resnets = nn.ModuleList(resnet for resnet, _ in pairs)
        resamplers = nn.ModuleList([] if resample is None else [under_conv(resample)])
        self.upsamplers: Iterable[nn.Module] = resamplers if up else ()
        self.downsamplers: Iterable[nn.Module] = () if up else resamplers

    def _run(self, block: nn.Module, *inputs: Tensor) -> Tensor:
        if self.gradient_checkpointing and torch.is_grad_enabled():
            return self._gradient_checkpointing_func(block, *inputs)
        return block(*inputs)

    def forward(self, x: Tensor, skips: Sequence[Tensor], time: Tensor, context: Tensor) -> tuple[Tensor, ...]:
        """Return the output, followed by the updated skip connections."""
        skips = list(skips)
        for resnet, attention in zip(self.resnets, self.attentions, strict=True):
            x = self._run(resnet, torch.cat([x, skips.pop()], 1) if self.up else x, time)
            x = self._run(attention, x, context)
            skips += [x] * (not self.up)
        for sampler in self.downsamplers:
            skips.append(x := sampler(x))
        for sampler in self.upsamplers:
            x = sampler(F.interpolate(x, scale_factor=2.0))
        return x, *skips


class _LambdaUNet(nn.Module):
    def __init__(self, size: Any) -> None:
        super().__init__()
        widths, groups, heads = size.block_out_channels, size.norm_num_groups, size.num_attention_heads
        first, last = widths[0], len(widths) - 1

        def pair(before: int, level: int) -> tuple[nn.Module, nn.Module]:
            width, grid, tokens = widths[level], size.sample_size >> level, size.num_embeddings // 2
            local = SelfLambda(width, heads, width // heads, size.local_size)
            cross = CrossLambda(width, heads, width // heads, size.cross_attention_dim, grid, tokens)
            return SeparableResidual(before, width, 4 * first, groups), LambdaBlock(width, groups, local, cross)

        self.conv_in = Separable(size.in_channels, first)
        self.time_proj = Timesteps(first, flip_sin_to_cos=True, downscale_freq_shift=0)
        self.time_embedding = TimestepEmbedding(first, 4 * first)
        self.encoder_hid_proj = nn.Linear(size.embedding_dim, size.cross_attention_dim)
        self.down_blocks, self.up_blocks, skips = nn.ModuleList(), nn.ModuleList(), [first]
        for level, width in enumerate(widths):
            pairs = [pair(width if index else skips[-1], level) for index in range(size.layers_per_block)]
            self.down_blocks.append(_Level(pairs, False, nn.Conv2d(width, width, 3, 2, 1) if level < last else None))
            skips += [width] * (len(pairs) + (level < last))
        for level, width in reversed(list(enumerate(widths))):
            inputs = [widths[min(level + 1, last)], *[width] * size.layers_per_block]
            pairs = [pair(before + skips.pop(), level) for before in inputs]
            self.up_blocks.append(_Level(pairs, True, nn.Conv2d(width, width, 3, padding=1) if level else None))
        self.conv_norm_out, self.conv_out = nn.GroupNorm(groups, first), Separable(first, size.out_channels)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        for end in (self.conv_in, self.conv_out) if size.open_ends else ():
            end.init_as_identity()

    def forward(self, sample: Tensor, timestep: Tensor, tokens: Tensor) -> Tensor:
        time, context = self.time_embedding(self.time_proj(timestep).to(sample.dtype)), self.encoder_hid_proj(tokens)
        skips = [x := self.conv_in(sample.contiguous(memory_format=torch.channels_last))]
        for level in (*self.down_blocks, *self.up_blocks):
            x, *skips = level(x, skips, time, context)
        return self.conv_out(F.silu(self.conv_norm_out(x))).contiguous()


class MoebiusModel(_TokenDenoiser):
    """The LλMI U-Net. The defaults are the published size; `Moebius` explains them."""

    _repeated_blocks = ("SeparableResidual", "LambdaBlock")
    output_layer = "diff_model.conv_out.conv_pw"

    @register_to_config
    def __init__(
        self,
        in_channels: int = 9,
        out_channels: int = 4,
        sample_size: int = 64,
        block_out_channels: Sequence[int] = (320, 640, 1280),
        layers_per_block: int = 2,
        num_attention_heads: int = 8,
        norm_num_groups: int = 32,
        local_size: int = 15,
        cross_attention_dim: int = 768,
        embedding_dim: int = 3072,
        num_embeddings: int = 20,
        open_ends: bool = False,
    ) -> None:
        super().__init__()
        self.embedding_layer = nn.Embedding(num_embeddings, embedding_dim)
        self.diff_model = _LambdaUNet(self.config)

    def _denoise(self, sample: Tensor, timestep: Tensor, tokens: Tensor) -> Tensor:
        return self.diff_model(sample, timestep, tokens)


class TokenUNetModel(_TokenDenoiser):
    """A stock `UNet2DConditionModel`, configured by `unet`, and the table of tokens that is its context."""

    _repeated_blocks = ("ResnetBlock2D", "Transformer2DModel")
    output_layer = "diff_model.conv_out"

    @register_to_config
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        block_out_channels: Sequence[int],
        embedding_dim: int,
        num_embeddings: int,
        unet: dict[str, Any],
    ) -> None:
        super().__init__()
        self.embedding_layer = nn.Embedding(num_embeddings, embedding_dim)
        self.diff_model = UNet2DConditionModel(
            in_channels=in_channels, out_channels=out_channels, block_out_channels=block_out_channels, **unet
        )

    def _denoise(self, sample: Tensor, timestep: Tensor, tokens: Tensor) -> Tensor:
        return self.diff_model(sample, timestep, tokens, return_dict=False)[0]


@option
class Moebius(NetworkSize):
    """The size of an LλMI U-Net. The defaults are those of the published weights."""

    latent_channels: Count = 4  # the codec's latent channels
    sample_size: Count = 64  # the latent size that the position tables are made for
    block_out_channels: Annotated[tuple[Count, ...], Field(min_length=1)] = (320, 640, 1280)  # a width for each level
    layers_per_block: Count = 2  # on the way down; one more on the way up
    num_attention_heads: Count = 8  # the number of heads in each lambda layer
    norm_num_groups: Count = 32  # the number of groups in every GroupNorm
    local_size: Count = 15  # the kernel size of the self-lambda's local filters
    cross_attention_dim: Count = 768  # the width of the context
    embedding_dim: Count = 3072  # the width of the learnt tokens
    num_embeddings: Tokens = 20  # half for background, half for foreground
    open_ends: bool = False  # initialise the first and last layers to lose no detail, which shortens training

    def __post_init__(self) -> None:
        for name in ("num_attention_heads", "norm_num_groups"):
            if any(width % getattr(self, name) for width in self.block_out_channels):
                raise UserError(f"{name}={getattr(self, name)} must divide each of {list(self.block_out_channels)}")
        if self.local_size % 2 == 0:
            raise UserError(f"local_size={self.local_size} has no middle; make it odd")
        if self.sample_size % (unit := 2 ** (len(self.block_out_channels) - 1)):
            raise UserError(f"sample_size={self.sample_size} cannot be halved at each level; use a multiple of {unit}")

    def config(self) -> dict[str, Any]:
        channels = {"in_channels": 2 * self.latent_channels + 1, "out_channels": self.latent_channels}
        return Stock({"_class_name": "MoebiusModel", **dataclasses.asdict(self), **channels}, PART).config()


@option
class StockUNet(NetworkSize):
    """diffusers' `UNet2DConditionModel`, with a table of tokens as its context."""

    latent_channels: Count = 4  # the codec's latent channels
    num_embeddings: Tokens = 20  # half for background, half for foreground
    unet: dict[str, Any] = dataclasses.field(default_factory=dict)  # its arguments, except the in and out channels

    def __post_init__(self) -> None:
        known = set(UNet2DConditionModel._get_init_keys(UNet2DConditionModel)) - {"self", "in_channels", "out_channels"}
        for name in set(self.unet) - known:
            raise UserError(f"unet.{name} is not a setting; {suggestion(name, known)}")
        try:
            with torch.device("meta"):
                self.build()
        except (ValueError, TypeError) as error:
            raise UserError(f"unet: {error}") from error

    def config(self) -> dict[str, Any]:
        channels = {"in_channels": 2 * self.latent_channels + 1, "out_channels": self.latent_channels}
        return Stock(with_tokens(self.unet | channels, self.num_embeddings), PART).config()
