"""The network of Latent Dynamics Reasoning (arXiv 2608.09926): keypoint encoder, integrator and warp renderer."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

from lightning_video.backbones.architecture import NetworkSize, Stock
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Positive, Whole, option
from lightning_video.methods.ldr.keypoints import Motion, resize, roll_out, sample, soft_argmax
from lightning_video.methods.ldr.phyworld import GIVEN

ENCODER_STRIDE = 8


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)


def _unit(inputs: int, outputs: int, groups: int, kernel: int = 3) -> list[nn.Module]:
    return [_conv(inputs, outputs, kernel), nn.GroupNorm(groups, outputs), nn.ReLU()]


def _down(inputs: int, outputs: int, groups: int) -> nn.Module:
    return nn.Sequential(*_unit(inputs, outputs, groups), nn.AvgPool2d(2))


def _up(inputs: int, outputs: int, groups: int) -> nn.Module:
    return nn.Sequential(nn.Upsample(scale_factor=2), *_unit(inputs, outputs, groups))


def _zeroed(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _images(x: Tensor) -> Tensor:
    """Flatten `[B, N, C, H, W]` to a channels-last batch, the layout in which narrow convolutions are fastest."""
    return x.movedim(2, -1).contiguous().flatten(0, 1).movedim(-1, 1)


class Residual(nn.Module):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        first = [nn.GroupNorm(groups, width), nn.ReLU()]
        self.layers = nn.Sequential(*first, *_unit(width, width, groups), _conv(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


class Blend(nn.Module):
    """A U-Net that chooses, for each cell, among the background's flow and the keypoints'."""

    def __init__(self, flows: int, down: Sequence[int], up: Sequence[int], groups: int) -> None:
        super().__init__()
        skips = [4 * flows, *down]
        joined = [skips[-1], *(a + b for a, b in zip(up, reversed(skips[:-1]), strict=True))]
        self.down = nn.ModuleList(_down(a, b, groups) for a, b in itertools.pairwise(skips))
        self.up = nn.ModuleList(_up(a, b, groups) for a, b in zip(joined[:-1], up, strict=True))
        self.head = _zeroed(_conv(joined[-1], flows, 7))  # with random init the background can take all weight

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(x)
            x = block(x)
        for block in self.up:
            x = torch.cat([block(x), skips.pop()], 1)
        return self.head(x)


class Generator(nn.Module):
    """Warps the source where it is visible and inpaints the rest. Source features are computed once for all frames."""

    def __init__(self, widths: Sequence[int], blocks: int, groups: int) -> None:
        super().__init__()
        fine, middle, coarse = widths
        stem = nn.Sequential(*_unit(3, fine, groups, 7))
        self.down = nn.ModuleList([stem, _down(fine, middle, groups), _down(middle, coarse, groups)])
        self.residuals = nn.Sequential(*(Residual(coarse, groups) for _ in range(blocks)))
        self.up = nn.ModuleList([_up(coarse, middle, groups), _up(middle, fine, groups)])
        self.head = _conv(fine, 3, 7)

    def forward(self, source: Tensor, flow: Tensor, visible: Tensor) -> Tensor:
        """`source` is `[B, 3, S, S]` in [0, 1]; `flow` and `visible` have B x N rows, as the result does."""
        fine = self.down[0](source)
        middle = self.down[1](fine)
        coarse = self.down[2](middle)

        def warped(features: Tensor) -> tuple[Tensor, Tensor]:
            """Return the visible part of the warped features, and the mask of what is left to inpaint."""
            size = features.shape[-1]
            seen, moved = resize(visible, size), resize(flow, size).unflatten(0, (len(source), -1))
            return _images(sample(features.to(flow.dtype), moved)) * seen, 1 - seen

        kept, hole = warped(coarse)
        x = self.up[0](kept + self.residuals(kept) * hole)
        kept, hole = warped(middle)
        x = self.up[1](kept + x * hole)
        kept, hole = warped(torch.cat([fine, source], 1))
        return kept[:, -3:] + self.head(kept[:, :-3] + x * hole).sigmoid() * hole


class Prediction(NamedTuple):
    encoded: Tensor  # [B, T, K, 3]: the poses of the frames that went in
    rolled: Tensor  # [B, horizon, K, 3]: the poses that follow the first three
    pixels: Tensor  # [B, 3, N, S, S] in [-1, 1]
    background: Tensor  # [B, N, R, R]: the blend's weight on the flow that moves nothing


class LDRModel(ModelMixin, ConfigMixin):
    """The LDR network. `LDR` documents its arguments."""

    @register_to_config
    def __init__(
        self,
        keypoints: int = 16,
        grid: int = 64,
        groups: int = 8,
        encoder_widths: Sequence[int] = (32, 64, 64, 96, 96, 128, 128),
        correction_width: int = 256,
        bound: float = 0.5,
        kappa: float = 0.15,
        blend_down: Sequence[int] = (64, 128, 256, 256),
        blend_up: Sequence[int] = (256, 128, 64, 32),
        generator_widths: Sequence[int] = (32, 64, 128),
        residual_blocks: int = 3,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for index, (a, b) in enumerate(itertools.pairwise([3, *encoder_widths])):
            layers += [_conv(a, b, 3 if index else 7, 1 + index % 2), nn.GroupNorm(groups, b), nn.SiLU()]
        self.encoder = nn.Sequential(*layers, _conv(encoder_widths[-1], keypoints, 1))
        self.correction = nn.Sequential(
            nn.Linear(6 * keypoints, correction_width),
            nn.SiLU(),
            nn.Linear(correction_width, correction_width),
            nn.SiLU(),
            _zeroed(nn.Linear(correction_width, 3 * keypoints)),
        )
        self.rho = nn.Parameter(torch.tensor([kappa + math.log(-math.expm1(-kappa))]))  # FSDP cannot shard a scalar
        self.blend = Blend(1 + keypoints, blend_down, blend_up, groups)
        self.generator = Generator(generator_widths, residual_blocks, groups)

    def forward(self, pixels: Tensor, horizon: int, skip: int = 0, reconstruct: bool = False) -> Prediction:
        """Encode `pixels` `[B, 3, T, S, S]`, roll out from the first three frames, and render from the third.

        The first `skip` frames are not rendered. With `reconstruct`, the T encoded poses are rendered after the rest.
        """
        if pixels.shape[2] < GIVEN:
            raise UserError(f"a rollout starts from {GIVEN} frames, but {pixels.shape[2]} were given")
        logits = self.encoder(_images(pixels.transpose(1, 2))).to(pixels.dtype)
        encoded = soft_argmax(logits).unflatten(0, (len(pixels), -1))
        with torch.autocast(pixels.device.type, enabled=False):  # gravity's step is below bf16's resolution
            kappa = nn.functional.softplus(self.rho)
            rolled = roll_out(encoded[:, :GIVEN], horizon, kappa, self._corrected)
        targets = torch.cat([rolled[:, skip:], encoded], 1) if reconstruct else rolled[:, skip:]
        return Prediction(encoded, rolled, *self.render(pixels[:, :, GIVEN - 1], encoded[:, GIVEN - 1], targets))

    def _corrected(self, state: Tensor) -> Tensor:
        return self.config.bound * self.correction(state).tanh()

    def render(self, frame: Tensor, pose: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Render `frame`, whose pose is `pose`, in each pose of `targets`. Also returns the background's weight."""
        source, motion = (frame.clamp(-1, 1) + 1) / 2, Motion(pose, targets, self.config.grid)
        flows, batch_shape = motion.flows(), targets.shape[:2]
        moved = sample(resize(source, self.config.grid), flows.flatten(1, 2)).unflatten(1, flows.shape[1:3])
        logits = self.blend(_images(torch.cat([motion.heat(), moved], 3).flatten(2, 3)))
        weights = logits.to(flows.dtype).contiguous().softmax(1)
        flow = (weights[:, :, None] * flows.flatten(0, 1)).sum(1)
        pictures = self.generator(source, flow, motion.visible().flatten(0, 1)[:, None])
        return (2 * pictures - 1).unflatten(0, batch_shape).transpose(1, 2), weights[:, 0].unflatten(0, batch_shape)


@option
class LDR(NetworkSize):
    """The size of an LDR network. The defaults are the paper's."""

    keypoints: Count = 16  # the number of keypoints that are tracked
    grid: Count = 64  # the resolution of the flow field
    groups: Count = 8  # the number of groups in every GroupNorm
    encoder_widths: tuple[Count, ...] = (32, 64, 64, 96, 96, 128, 128)  # widths of the encoder's seven convolutions
    correction_width: Count = 256  # the width of the MLP that corrects the velocity
    # Scales that MLP's first layer at the start. At 1 it begins almost linear, and is slow to learn what a wall does.
    correction_gain: Positive = 1.0
    bound: Positive = 0.5  # the largest correction in one frame; the picture is 2 wide
    kappa: Positive = 0.15  # the initial value of the learned threshold under which acceleration is treated as noise
    blend_down: tuple[Count, ...] = (64, 128, 256, 256)  # widths of the down path of the U-Net that blends the flows
    blend_up: tuple[Count, ...] = (256, 128, 64, 32)  # widths of that U-Net's up path
    generator_widths: tuple[Count, ...] = (32, 64, 128)  # the generator's widths at full, half and quarter size
    residual_blocks: Whole = 3  # the number of residual blocks in the generator

    def __post_init__(self) -> None:
        depth = len(self.blend_down)
        counts = {"encoder_widths": 7, "generator_widths": 3, "blend_down": depth, "blend_up": depth}
        for name, count in counts.items():
            widths = list(getattr(self, name))
            if len(widths) != count:
                raise UserError(f"{name}={widths} must have {count} widths")
            if any(width % self.groups for width in widths):
                raise UserError(f"{name}={widths} cannot be split into groups={self.groups}; use multiples of that")
        if self.grid % 2**depth:
            raise UserError(f"grid={self.grid} cannot be halved for each of blend_down; use a multiple of {2**depth}")

    def config(self) -> dict[str, Any]:
        return Stock(dataclasses.asdict(self) | {"_class_name": LDRModel.__name__}, "predictor").config()

    def build(self) -> nn.Module:
        network: Any = super().build()
        for parameter in network.correction[0].parameters():
            parameter.detach().mul_(self.correction_gain)
        return cast(nn.Module, network)
