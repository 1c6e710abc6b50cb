"""Flow matching with time as an angle (TrigFlow): z = cos(tau) * clean + sin(tau) * noise, in float64.

A flow model is only wrapped, not changed. Its sigma is sin / (cos + sin), and its input is z / (cos + sin).
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_video.diffusion.flow import per_sample
from lightning_video.diffusion.history import Velocity

Field = Callable[[Tensor, Tensor], Tensor]  # (z, an angle for each sample) -> dz / dtau


def angle_of(sigma: Tensor) -> Tensor:
    return torch.atan2(sigma.double(), 1 - sigma.double())


def sigma_of(tau: Tensor) -> Tensor:
    return tau.sin() / (tau.cos() + tau.sin())


def cos_sin(tau: Tensor) -> tuple[Tensor, Tensor]:
    """Return both, shaped to broadcast over a video."""
    return per_sample(tau.cos()), per_sample(tau.sin())


def noised(clean: Tensor, noise: Tensor, tau: Tensor) -> Tensor:
    cos, sin = cos_sin(tau)
    return cos * clean + sin * noise


def denoised(field: Field, z: Tensor, tau: Tensor) -> Tensor:
    """Return the field's estimate of the clean sample."""
    cos, sin = cos_sin(tau)
    return cos * z - sin * field(z, tau)


def on_angles(velocity: Velocity, dtype: torch.dtype) -> Field:
    """Wrap a flow model, which is given its input in `dtype`."""

    def field(z: Tensor, tau: Tensor) -> Tensor:
        cos, sin = cos_sin(tau)
        noisy = z / (cos + sin)
        return (cos - sin) * noisy + velocity(noisy.to(dtype), sigma_of(tau)).double() / (cos + sin)

    return field
