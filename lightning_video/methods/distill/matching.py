"""Distribution matching between a teacher and a critic, as DMD, rCM and AnyFlow share it."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_video.core.batches import LatentBatch, Lead, Text
from lightning_video.core.errors import UserError
from lightning_video.diffusion.distill import distribution_matching
from lightning_video.diffusion.flow import add_noise, sample_mean, to_clean
from lightning_video.diffusion.samplers import text_guided
from lightning_video.engine.role import Role
from lightning_video.methods.latent import LatentRegime


class Noising(NamedTuple):
    """How a sample is noised before it is scored."""

    noise: Tensor
    time: Tensor  # what the networks are told
    sigma: Tensor  # the share of noise, which differs from `time` only under a shift below 1


def with_critic(arguments: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Start the critic from the teacher's weights, by default with the student's LoRA, optimizer and memory savings."""
    if "critic" in given or "teacher" not in (given if arguments.get("critic") else arguments):
        return arguments
    start = {name: getattr(arguments["teacher"], name) for name in ("weights", "base_loras")}
    own = {
        name: getattr(arguments["student"], name) for name in ("lora", "optim", "recompute", "frozen_dtype", "offload")
    }
    return arguments | {"critic": dataclasses.replace(arguments.get("critic") or Role(**start, **own), **start)}


class Matching:
    """The losses of the student and of the critic, for each sample.

    Args:
        teacher_scale: The teacher's guidance scale, in diffusers' convention.
        critic_scale: The same for the critic.
    """

    def __init__(self, regime: LatentRegime, teacher_scale: float, critic_scale: float = 1.0) -> None:
        critic = regime.roles["critic"]
        if critic.optim is None or regime.roles["teacher"].optim is not None:
            raise UserError("the critic must train and the teacher must not; give an optim to the critic alone")
        if critic.ema is not None:
            raise UserError("critic.ema would never be used; remove it")
        self.regime, self.scales = regime, {"teacher": teacher_scale, "critic": critic_scale}

    @torch.no_grad()
    def _predict_x0(self, role: str, noisy: Tensor, at: Noising, history: Lead | None, batch: LatentBatch) -> Tensor:
        bind = partial(self.regime.denoiser(role).bind, reuse=False)
        velocity = text_guided(bind, batch.text, batch.negative, history, self.scales[role])
        return to_clean(noisy, velocity(noisy, at.time), at.sigma)

    def student_loss(self, x: Tensor, at: Noising, history: Lead | None, batch: LatentBatch) -> Tensor:
        """Move the student's sample along the teacher's prediction minus the critic's. It is half a mean square."""
        noisy = add_noise(x.detach(), at.noise, at.sigma).noisy
        teacher_x0 = self._predict_x0("teacher", noisy, at, history, batch)
        critic_x0 = self._predict_x0("critic", noisy, at, history, batch)
        return distribution_matching(x, teacher_x0, critic_x0 - teacher_x0)

    def critic_loss(self, x: Tensor, at: Noising, history: Lead | None, text: Text) -> Tensor:
        """Flow matching on the student's sample: the mean squared error of the critic's velocity."""
        path = add_noise(x, at.noise, at.sigma)
        return sample_mean((self.regime.denoiser("critic")(path.noisy, at.time, text, history) - path.velocity) ** 2)
