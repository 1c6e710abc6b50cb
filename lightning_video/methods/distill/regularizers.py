"""Further terms of a DMD student's loss. Each gives a value for each sample."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from lightning_video.core.option import Positive, option
from lightning_video.diffusion.flow import sample_mean


class Rollout(NamedTuple):
    """The student's output, as a regulariser receives it."""

    latents: Tensor  # the scored frames, [B, C, T, h, w]
    joined: Tensor  # the student's chunks, joined in time, before any re-encoding
    chunk: int  # latent frames in a chunk
    consistency: Tensor  # [B]: half the squared distance of the exit steps' estimates from those of earlier steps
    last_frame: Callable[[Tensor], Tensor]  # a chunk -> its last pixel frame, encoded alone, without gradient


@runtime_checkable
class Regularizer(Protocol):
    def __call__(self, rollout: Rollout) -> Tensor:
        """Return the weighted loss term of each sample, `[B]`."""


@option
class Consistency:
    """Keeps a stage's exit step close to the estimates of the steps before it."""

    weight: Positive = 0.25

    def __call__(self, rollout: Rollout) -> Tensor:
        return self.weight * rollout.consistency


@option
class Smoothness:
    """Makes each chunk begin where the one before it ends. It needs a self-rollout that scores two or more."""

    weight: Positive = 0.01

    def __call__(self, rollout: Rollout) -> Tensor:
        chunks = rollout.joined.split(rollout.chunk, 2)
        ends = torch.cat([rollout.last_frame(chunk) for chunk in chunks[:-1]], 2)
        return self.weight * 0.5 * sample_mean((rollout.joined[:, :, rollout.chunk :: rollout.chunk] - ends) ** 2)


@option
class MeanVariance:
    """The KL divergence of a normal with a sample's mean and variance from a normal with the target ones."""

    weight: Positive = 1.0
    mean: float = 0.0  # the target mean of the latents
    variance: Positive = 1.0  # the target variance
    per: Literal["sample", "chunk"] = "sample"  # what each mean and variance is taken over
    frames: Literal["all", "first"] = "all"  # which frames of each sample or chunk count

    def _divergence(self, x: Tensor) -> Tensor:
        variance, mean = torch.var_mean(x.flatten(1), 1, correction=0)
        ratio = variance.clamp(min=1e-6) / self.variance
        return 0.5 * (ratio + (mean - self.mean) ** 2 / self.variance - 1 - ratio.log())

    def __call__(self, rollout: Rollout) -> Tensor:
        x = rollout.latents
        parts = list(x.split(rollout.chunk, 2)) if self.per == "chunk" else [x]
        if self.frames == "first":
            parts = [part[:, :, :1] for part in parts]
        parts = [part for part in parts if part.shape == parts[0].shape]  # a partial chunk has only its first frame
        return self.weight * torch.stack([self._divergence(part) for part in parts]).mean(0)
