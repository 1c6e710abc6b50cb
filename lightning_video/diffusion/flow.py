"""Rectified flow. Sigma lies in [0, 1], 1 being pure noise, and networks predict velocity = noise - clean."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.functional.image import peak_signal_noise_ratio

from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, NonNegative, Positive, Probability, option

LEVELS = 1000  # noise levels in every training table
EXPONENTIAL_CAP = 7.0
PATCH = 2  # latent positions along each side of a token, in most models
_QUANTILES = 20 * LEVELS

Level = TypeVar("Level", Tensor, float)


class Path(NamedTuple):
    noisy: Tensor
    velocity: Tensor

    def error(self, prediction: Tensor) -> Tensor:
        """Return the flow matching loss of a predicted velocity."""
        return ((prediction - self.velocity) ** 2).mean()


def per_sample(value: Tensor) -> Tensor:
    """Reshape `[B]` to `[B, 1, 1, 1, 1]`, to broadcast over a video."""
    return value.view(-1, 1, 1, 1, 1)


def sample_mean(x: Tensor) -> Tensor:
    """The mean over all but the batch axis."""
    return x.flatten(1).mean(1)


def psnr(pixels: Tensor, truth: Tensor) -> Tensor:
    """The PSNR of each clip in dB, at most 100, for pixels in [-1, 1]."""
    pixels, truth = (x.flatten(1) for x in torch.broadcast_tensors(pixels, truth))
    return peak_signal_noise_ratio(pixels, truth, data_range=2.0, reduction="none", dim=1).clamp(max=100)


def add_noise(clean: Tensor, noise: Tensor, sigma: Tensor) -> Path:
    """noisy = (1 - sigma) * clean + sigma * noise, for a sigma per sample."""
    sigma = per_sample(sigma).to(clean)
    return Path((1 - sigma) * clean + sigma * noise, noise - clean)


def to_clean(noisy: Tensor, velocity: Tensor, sigma: Tensor) -> Tensor:
    """Undo `add_noise`, in float64."""
    return (noisy.double() - per_sample(sigma).to(noisy.device) * velocity.double()).to(noisy.dtype)


def is_between(sigma: Tensor, lowest: float, below: float) -> Tensor:
    """Test `lowest <= sigma < below` on fp32 timesteps, as stock pipelines do when they choose an expert."""
    timestep = (sigma * LEVELS).float()
    return (timestep >= lowest * LEVELS) & (timestep < below * LEVELS)


def shifted(sigma: Level, factor: float) -> Level:
    """Move sigma towards noise (factor > 1) or away from it, keeping 0 and 1."""
    return factor * sigma / (1 + (factor - 1) * sigma)


def token_count(shape: Sequence[int], patch: int = PATCH) -> int:
    """Count the transformer tokens of latents whose shape ends in (T, h, w)."""
    return math.prod(shape[-3:]) // patch**2


@option
class DynamicShift:
    """A shift that grows with the token count, along the line through two points."""

    kind: Literal["linear", "exponential"] = "linear"  # "exponential" takes e to the power of the line
    base_tokens: Count = 256  # the first point's token count
    max_tokens: Count = 4096  # the second point's token count
    base_shift: Positive = 0.5  # the line's value at the first point
    max_shift: Positive = 1.15  # the line's value at the second point
    cap: Positive | None = EXPONENTIAL_CAP  # the largest exponential shift
    patch: Count = PATCH  # latent positions along each side of the model's tokens

    def __post_init__(self) -> None:
        if self.max_tokens <= self.base_tokens:
            raise UserError(f"max_tokens={self.max_tokens} must exceed base_tokens={self.base_tokens}")
        if self.kind == "linear" and self.cap != EXPONENTIAL_CAP:
            raise UserError("cap needs kind=exponential; remove it")

    def __repr__(self) -> str:
        """Leave out `cap` and `patch` at their defaults, because the cache key of ODE pairs hashes this text."""
        usual = (("cap", EXPONENTIAL_CAP), ("patch", PATCH))
        shown = (f"{name}={value!r}" for name, value in dataclasses.asdict(self).items() if (name, value) not in usual)
        return f"DynamicShift({', '.join(shown)})"

    def uncapped(self, tokens: int) -> float:
        slope = (self.max_shift - self.base_shift) / (self.max_tokens - self.base_tokens)
        mu = self.base_shift + (tokens - self.base_tokens) * slope
        if self.kind == "linear" and mu <= 0:
            raise UserError(f"the dynamic shift is {mu:.3g} at {tokens} tokens; raise base_shift to make it positive")
        return mu if self.kind == "linear" else math.exp(mu)

    def factor(self, tokens: int) -> float:
        return self.uncapped(tokens) if self.kind == "linear" else min(self.uncapped(tokens), self.cap or math.inf)


Shift = Positive | DynamicShift | None


def shift_factor(shift: Shift, tokens: int) -> float:
    return shift.factor(tokens) if isinstance(shift, DynamicShift) else shift or 1.0


def shift_at(shift: Shift, shape: Sequence[int], halvings: int = 0) -> float:
    """Return the shift factor for latents of `shape` (..., T, h, w), after halving their sides `halvings` times."""
    return shift_factor(shift, token_count(shape, getattr(shift, "patch", PATCH)) // 4**halvings)


def level_index(u: Tensor) -> Tensor:
    """Map u in [0, 1] to an index into the table of noise levels. Large u means little noise."""
    return (u * LEVELS).long().clamp(0, LEVELS - 1)


@option
class FlowSchedule:
    """Which noise levels training visits, and how much each counts."""

    # the first three choose how noise levels are drawn, and the last two how the loss is weighted
    weighting: Literal["uniform", "logit_normal", "mode", "sigma_sqrt", "cosmap"] = "uniform"
    logit_mean: float = 0.0  # the mean of "logit_normal"
    logit_std: Positive = 1.0  # the standard deviation of "logit_normal"
    mode_scale: NonNegative = 1.29  # the scale of "mode"
    shift: Shift = None
    noise_range: tuple[Probability, Probability] | None = None  # train only these sigmas, after the shift

    def __post_init__(self) -> None:
        if self.weighting != "logit_normal" and (self.logit_mean, self.logit_std) != (0.0, 1.0):
            raise UserError(f"logit_mean and logit_std need weighting=logit_normal, not {self.weighting}")
        if self.weighting != "mode" and self.mode_scale != FlowSchedule.mode_scale:
            raise UserError(f"mode_scale needs weighting=mode, not {self.weighting}")
        if self.noise_range and self.noise_range[0] >= self.noise_range[1]:
            raise UserError(f"noise_range={list(self.noise_range)} is empty; write [lowest, highest], such as [0, 0.9]")

    def draw(self, draws: Draws) -> Tensor:
        """Draw u in [0, 1] for each sample. `sigma` turns it into a noise level."""
        if self.noise_range:
            return draws.uniform()
        if self.weighting == "logit_normal":
            return torch.sigmoid(self.logit_mean + self.logit_std * draws.normal())
        return self._from_uniform(draws.uniform())

    def _from_uniform(self, v: Tensor) -> Tensor:
        if self.weighting == "logit_normal":
            return torch.sigmoid(self.logit_mean + self.logit_std * torch.special.ndtri(v))
        if self.weighting == "mode":
            return 1 - v - self.mode_scale * (torch.cos(math.pi * v / 2) ** 2 - 1 + v)
        return v

    def _level(self, u: Tensor, shape: Sequence[int]) -> Tensor:
        return shifted(1 - level_index(u).double() / LEVELS, shift_at(self.shift, shape))

    def quantiles(self, shape: Sequence[int], lowest: float = 0.0, below: float = math.inf) -> Tensor:
        """List equally likely sigmas of this distribution, cut to [lowest, below) and to `noise_range`."""
        sigmas = self._level(self._from_uniform((torch.arange(_QUANTILES, device="cpu") + 0.5) / _QUANTILES), shape)
        least, most = self.noise_range or (0, 1)
        return sigmas[is_between(sigmas, lowest, below) & (sigmas > least - 1e-9) & (sigmas < most + 1e-9)]

    def between(self, v: Tensor, shape: Sequence[int], lowest: float = 0.0, below: float = math.inf) -> Tensor:
        """Map uniform v in [0, 1) to sigmas from this distribution, cut to [lowest, below) after the shift."""
        if not len(inside := self.quantiles(shape, lowest, below)):
            least, most = self.noise_range or (lowest, below)
            fix = "widen its noise_range" if self.noise_range else "change its shift"
            raise UserError(f"regime.schedule never draws a noise level from {least} to {most}; {fix}")
        return inside.to(v.device, non_blocking=True)[(v * len(inside)).long()]

    def sigma(self, u: Tensor, shape: Sequence[int]) -> Tensor:
        return self.between(u, shape) if self.noise_range else self._level(u, shape)

    def loss(self, prediction: Tensor, target: Tensor, sigma: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the weighted squared error of each sample. `mask` weights each latent's, and is shrunk to fit."""
        error = (prediction - target) ** 2
        if mask is not None:
            error = error * F.avg_pool3d(mask, (1, *[mask.shape[-1] // error.shape[-1]] * 2))
        error = sample_mean(error)
        sigma = sigma.to(error)
        if self.weighting == "sigma_sqrt":
            return error / sigma**2
        if self.weighting == "cosmap":
            return error * 2 / (math.pi * (1 - 2 * sigma + 2 * sigma**2))
        return error
