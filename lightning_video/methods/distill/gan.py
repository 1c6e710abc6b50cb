"""Adversarial losses on the critic's heads. As in Helios, a low logit means real."""

from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import softplus

from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import NonNegative, Positive, Whole, option

Discriminate = Callable[[Tensor], Tensor]  # noisy latents -> logits [B, heads]


@option
class Penalty:
    """R1 or R2 by finite differences: how far a little noise in the input moves the logits."""

    weight: Positive = 100.0
    sigma: Positive = 0.1  # the standard deviation of that noise
    slope: bool = False  # divide by sigma squared, which estimates the squared gradient

    def __call__(self, discriminate: Discriminate, x: Tensor, logits: Tensor, draws: Draws) -> Tensor:
        change = ((discriminate(x + self.sigma * draws.like(x)) - logits) ** 2).mean()
        return self.weight * (change / self.sigma**2 if self.slope else change)


@option
class Gan:
    """Heads that make the critic a discriminator, and their losses."""

    blocks: tuple[Whole, ...] = ()  # transformer blocks, from 0, whose outputs get a head
    final: bool = True  # a head on the critic's velocity
    width: Annotated[int, Field(ge=32, multiple_of=32)] = 768  # channels in a head
    start: Whole = 0  # the first step with these losses
    generator_weight: NonNegative = 0.05  # the weight of the student's adversarial loss
    critic_weight: Positive = 0.01  # the weight of the discriminator's loss
    r1: Penalty | None = None  # the gradient penalty on real samples
    r2: Penalty | None = None  # the gradient penalty on generated samples
    crop: bool = False  # judge a random window of half the height and width: less memory, another objective
    heads_only: bool = False  # the discriminator's losses train only the heads, not the critic

    def __post_init__(self) -> None:
        if not self.blocks and not self.final:
            raise UserError("there is no head; list some blocks or set final=true")
        if len(set(self.blocks)) != len(self.blocks):
            raise UserError(f"blocks={list(self.blocks)} names a block twice; list each once")

    def _windowed(self, discriminate: Discriminate, like: Tensor, draws: Draws) -> Discriminate:
        """Wrap `discriminate` with one random crop for each sample, shared by an input and its perturbed copy."""
        if not self.crop:
            return discriminate
        height, width = (side // 2 for side in like.shape[-2:])
        corners = list(zip(*(draws.on_host().integers(side + 1).tolist() for side in (height, width)), strict=True))

        def cropped(x: Tensor) -> Tensor:
            windows = [x[i, ..., top : top + height, left : left + width] for i, (top, left) in enumerate(corners)]
            return discriminate(torch.stack(windows))

        return cropped

    def generator_loss(self, discriminate: Discriminate, fake: Tensor, draws: Draws) -> Tensor:
        """Return the student's weighted adversarial loss for each sample."""
        return self.generator_weight * softplus(self._windowed(discriminate, fake, draws)(fake)).mean(1)

    def critic_losses(
        self, discriminate: Discriminate, fake: Tensor, real: Tensor, draws: Draws, fake_logits: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return the discriminator's loss and penalties. Pass `fake_logits`, if known, to save a call."""
        on_fake, on_real = self._windowed(discriminate, fake, draws), self._windowed(discriminate, real, draws)
        fake_logits = on_fake(fake) if fake_logits is None else fake_logits
        real_logits = on_real(real)
        losses = {"gan": self.critic_weight * (softplus(-fake_logits).mean() + softplus(real_logits).mean())}
        if self.r1 is not None:
            losses["r1"] = self.r1(on_real, real, real_logits, draws)
        if self.r2 is not None:
            losses["r2"] = self.r2(on_fake, fake, fake_logits, draws)
        return losses
