"""DDPM noise on Stable Diffusion's schedule: noisy = sqrt(alpha_bar) * clean + sqrt(1 - alpha_bar) * noise.

Timesteps are integers from 0 to 999, and latents are `[B, C, H, W]`.
"""

import functools
import math
from collections.abc import Callable
from typing import Annotated, Literal

import torch
from diffusers import DDIMScheduler
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import NonNegative, option

LEVELS = 1000
BETAS = (0.00085, 0.012)
Timestep = Annotated[int, Field(ge=0, lt=LEVELS)]
Predictor = Callable[[Tensor, Tensor, bool], Tensor]  # (noisy, timestep, foreground) -> noise


@functools.cache
def alphas_cumprod() -> Tensor:
    return (1 - torch.linspace(BETAS[0] ** 0.5, BETAS[1] ** 0.5, LEVELS, dtype=torch.float64) ** 2).cumprod(0)


def _alpha_sigma(timestep: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    alpha_bar = alphas_cumprod()[timestep.cpu()].view(-1, 1, 1, 1)
    return alpha_bar.sqrt().to(like), (1 - alpha_bar).sqrt().to(like)


def add_noise(clean: Tensor, noise: Tensor, timestep: Tensor) -> Tensor:
    alpha, sigma = _alpha_sigma(timestep, clean)
    return alpha * clean + sigma * noise


def to_clean(noisy: Tensor, noise: Tensor, timestep: Tensor) -> Tensor:
    alpha, sigma = _alpha_sigma(timestep, noisy)
    return (noisy - sigma * noise) / alpha


def cosine_loss(predicted: Tensor, noise: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(predicted, noise, 1).mean()


@option
class NoiseSchedule:
    """How timesteps and noise are drawn, and what a network predicts."""

    # Velocity (Salimans and Ho, 2022) is far easier for a small network, which need not copy its input exactly.
    prediction: Literal["noise", "velocity"] = "noise"
    logit_normal: bool = False  # favour the middle timesteps instead of sampling uniformly
    min_timestep: Timestep = 0  # the lowest timestep that is sampled
    max_timestep: Timestep = LEVELS - 1  # the highest timestep that is sampled
    offset: NonNegative = 0.0  # the scale of offset noise, which is constant over each channel

    def __post_init__(self) -> None:
        if self.min_timestep > self.max_timestep:
            raise UserError("min_timestep is above max_timestep; swap them")

    def timesteps(self, draws: Draws) -> Tensor:
        count = self.max_timestep - self.min_timestep + 1
        share = draws.normal().sigmoid() if self.logit_normal else draws.uniform()
        return self.min_timestep + (count * share).long().clamp(max=count - 1)

    def noise(self, like: Tensor, draws: Draws) -> Tensor:
        return draws.like(like) + self.offset * draws.normal(like.shape[1], 1, 1)

    def target(self, clean: Tensor, noise: Tensor, timestep: Tensor) -> Tensor:
        alpha, sigma = _alpha_sigma(timestep, clean)
        return noise if self.prediction == "noise" else alpha * noise - sigma * clean

    def to_noise(self, predicted: Tensor, noisy: Tensor, timestep: Tensor) -> Tensor:
        alpha, sigma = _alpha_sigma(timestep, noisy)
        return predicted if self.prediction == "noise" else alpha * predicted + sigma * noisy


@option
class Ddim:
    """Deterministic DDIM (Song et al., 2021), guided away from the foreground tokens."""

    steps: Annotated[int, Field(ge=1, le=LEVELS)] = 20  # denoising steps
    strength: Annotated[float, Field(gt=0, le=1)] = 1.0  # below 1, start later, from the noised source
    guidance: NonNegative = 2.5  # the guidance scale; 1 turns it off and halves the network calls

    def __post_init__(self) -> None:
        if not self.timesteps:
            raise UserError(f"strength={self.strength} leaves none of {self.steps} steps; raise one of them")

    @property
    def timesteps(self) -> list[int]:
        return [
            index * (LEVELS // self.steps) for index in reversed(range(math.floor(self.steps * self.strength + 1e-9)))
        ]

    def __call__(self, predict: Predictor, noise: Tensor, source: Callable[[], Tensor]) -> Tensor:
        """Sample clean latents. `source` returns the unmasked picture's latents, and is not called at strength 1."""
        scheduler = DDIMScheduler(LEVELS, *BETAS, "scaled_linear", clip_sample=False)
        scheduler.alphas_cumprod = alphas_cumprod()  # its own table is rounded to fp32
        scheduler.set_timesteps(self.steps)
        times = {time: torch.full((len(noise),), time, device=noise.device) for time in self.timesteps}
        x = noise if self.strength == 1 else add_noise(source(), noise, times[self.timesteps[0]])
        for time, now in times.items():
            noise = predict(x, now, False)
            if self.guidance != 1:
                noise = torch.lerp(predict(x, now, True), noise, self.guidance)
            x = scheduler.step(noise, time, x).prev_sample
        return x
