"""Discrete consistency distillation (Song et al., 2023), in the forms of Causal Forcing and of rCM."""

from itertools import pairwise
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from lightning_video.backbones.codec import Codec
from lightning_video.backbones.image_encoder import ImageEncoder
from lightning_video.backbones.tangents import without_dropout
from lightning_video.backbones.text import TextEncoder
from lightning_video.core.batches import LatentBatch
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, NonNegative, Positive, Probability, described
from lightning_video.diffusion.angles import angle_of, denoised, noised, on_angles
from lightning_video.diffusion.few_step import StepListSampler
from lightning_video.diffusion.flow import add_noise, per_sample, sample_mean, shifted, to_clean
from lightning_video.diffusion.history import HistoryDropout, HistoryWindow, Velocity
from lightning_video.diffusion.samplers import FlowSampler, full_batch
from lightning_video.engine.role import Role
from lightning_video.methods.base import Losses
from lightning_video.methods.distill.consistency import ConsistencyRegime


class DCMRegime(ConsistencyRegime):
    """The student's clean estimate must stay the same when the teacher takes a small step towards less noise.

    Args:
        sampler: The student's steps afterwards. Training does not depend on them.
        teacher_sampler: For the comparison in validation, and for the samples of `data=prompts`.
        teacher_guidance: Diffusers' guidance scale, less 1.
        form: "flow" is Causal Forcing's: one level for the batch, and the student's `ema`, if any, gives the target.
            "angle" is rCM's: a level for each sample, steps in the angle, and the live student gives the target.
        levels: The steps into which the way from noise to clean is divided.
        teacher_steps: How many of them the teacher takes between the two estimates.
        shift: Moves the levels towards noise.
        samples_per_prompt: With `data=prompts`, the teacher's samples for each; 1 by default.
        validation_steps: Further numbers of steps at which validation scores the student.
        history: Whether the networks continue earlier chunks. All are given the same clean history.
        image_encoder: The CLIP model of Wan 2.1's I2V and FLF2V; by default the one beside the codec.
        text_only: The share of samples trained without their picture, if the model allows that. By default 0.3.
    """

    @described
    def __init__(
        self,
        *,
        student: Role,
        teacher: Role,
        codec: Codec,
        text: TextEncoder,
        window: HistoryWindow = HistoryWindow(),
        sampler: StepListSampler = StepListSampler(),
        teacher_sampler: FlowSampler = FlowSampler(),
        teacher_guidance: NonNegative = 2.0,
        form: Literal["flow", "angle"] = "flow",
        levels: Annotated[int, Field(ge=2)] = 48,
        teacher_steps: Count = 1,
        shift: Positive = 5.0,
        samples_per_prompt: Count | None = None,
        validation_steps: tuple[Count, ...] = (),
        history: bool = False,
        dropout: HistoryDropout | None = None,
        image_encoder: ImageEncoder | None = None,
        text_only: Probability | None = None,
        accumulate: Count = 1,
    ) -> None:
        super().__init__(
            {"student": student, "teacher": teacher},
            *(sampler, codec, text, window, teacher_sampler, teacher_guidance, samples_per_prompt),
            validation_steps=validation_steps,
            history=history,
            dropout=dropout,
            image_encoder=image_encoder,
            text_only=text_only,
            accumulate=accumulate,
        )
        self.form, self.levels, self.teacher_steps, self.shift = form, levels, teacher_steps, shift
        if teacher_steps >= levels:
            raise UserError(f"teacher_steps={teacher_steps} must be fewer than levels={levels}")

    def losses(self, batch: LatentBatch, role: str, draws: Draws) -> Losses:
        x, history = self.clean(batch, draws)
        loss = self.flow_loss if self.form == "flow" else self.angle_loss
        return {"dcm": loss(self.student(batch, history), self.teacher(batch, history), x, draws).mean()}

    def flow_loss(self, student: Velocity, teacher: Velocity, x: Tensor, draws: Draws) -> Tensor:
        first = draws.shared.randrange(self.levels - self.teacher_steps)
        sigmas = self._sigmas(full_batch(first / self.levels, x))
        start = end = add_noise(x, draws.like(x), sigmas[0]).noisy
        for sigma, lower in pairwise(sigmas):
            end = end - per_sample(sigma - lower).to(x) * teacher(end, sigma)
        with torch.no_grad(), self.networks.averaged(), without_dropout(self.networks.network("student")):
            target = to_clean(end, student(end, sigmas[-1]), sigmas[-1])
        return sample_mean((to_clean(start, student(start, sigmas[0]), sigmas[0]) - target) ** 2)

    def angle_loss(self, student: Velocity, teacher: Velocity, x: Tensor, draws: Draws) -> Tensor:
        first = draws.uniform().double() * (1 - self.teacher_steps / self.levels)
        taus = [angle_of(sigma) for sigma in self._sigmas(first)]
        field, teacher_field = on_angles(student, x.dtype), on_angles(teacher, x.dtype)
        start = end = noised(x, draws.like(x), taus[0])
        for tau, lower in pairwise(taus):
            end = end - per_sample(tau - lower) * teacher_field(end, tau)
        with torch.no_grad(), without_dropout(self.networks.network("student")):
            target = denoised(field, end, taus[-1])
        return 100 * (denoised(field, start, taus[0]) - target).square().flatten(1).sum(1)

    def _sigmas(self, first: Tensor) -> list[Tensor]:
        """Return the noise levels that the teacher visits, from the share `first` of the way to clean."""
        return [shifted(1 - first - step / self.levels, self.shift) for step in range(self.teacher_steps + 1)]
