"""Continuous-time consistency distillation: sCM (Lu and Song, 2024), as rCM applies it to a flow model."""

import math
from typing import Annotated, Literal

import pydantic
import torch
from torch import Tensor

from lightning_video.backbones import tangents
from lightning_video.backbones.codec import Codec
from lightning_video.backbones.image_encoder import ImageEncoder
from lightning_video.backbones.text import TextEncoder
from lightning_video.core.batches import LatentBatch, Lead
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, NonNegative, Positive, Probability, Whole, described, option
from lightning_video.diffusion.angles import Field, cos_sin, noised, on_angles
from lightning_video.diffusion.few_step import StepListSampler
from lightning_video.diffusion.flow import per_sample
from lightning_video.diffusion.history import HistoryDropout, HistoryWindow
from lightning_video.diffusion.samplers import FlowSampler
from lightning_video.engine.role import Role
from lightning_video.engine.stepping import Figure
from lightning_video.methods.base import Losses
from lightning_video.methods.distill.consistency import ConsistencyRegime

_STEP = 1e-4


@option
class Scm:
    """The sCM loss. The student's clean estimate must not change along the teacher's trajectory."""

    mean: float = 0.7  # noise levels are sigmoid(mean + std * normal)
    std: Positive = 1.6  # the spread of those
    warmup: Whole = 1000  # steps over which the tangent's full form is phased in; in rCM, also the steps before DMD
    # "time_difference" takes a finite difference in time only, and "difference" in both arguments. They run in fp32.
    derivative: Literal["exact", "time_difference", "difference"] = "exact"
    step: Annotated[float, pydantic.Field(gt=0, lt=1)] = _STEP  # the angle that a finite difference spans

    def __post_init__(self) -> None:
        if self.derivative == "exact" and self.step != _STEP:
            raise UserError("step has no effect on derivative=exact; remove it")

    def check(self, student: Role) -> None:
        if self.derivative != "exact" and student.frozen_dtype != "float32":
            raise UserError(
                f"scm.derivative={self.derivative} would be lost in the rounding of {student.frozen_dtype} weights; "
                "set student.frozen_dtype=float32, or scm.derivative=exact"
            )

    @torch.no_grad()
    def change(self, network: torch.nn.Module, student: Field, z: Tensor, tau: Tensor, flow: Tensor) -> Tensor:
        """Return cos * sin times the derivative of the student's field along the teacher's `flow`."""
        rate, h = tau.cos() * tau.sin(), self.step
        along = per_sample(rate) * flow
        if self.derivative == "exact":
            return tangents.derivative(network, student, (z, tau), (along, rate))
        with tangents.in_fp32(z.device), tangents.without_dropout(network):
            if self.derivative == "difference":
                in_space, earlier = torch.zeros_like(z), math.cos(h) * z - math.sin(h) * flow
            else:
                in_space, earlier = tangents.derivative(network, student, (z, tau), (along, None)), z
            difference = math.cos(h) * student(z, tau) - student(earlier, tau - h)
        return in_space + per_sample(rate) * difference / math.sin(h)

    def terms(self, regime: ConsistencyRegime, batch: LatentBatch, x: Tensor, history: Lead, draws: Draws) -> Losses:
        """Return the loss, and the norm of the tangent. Only that norm shows progress: the loss stays near 100."""
        student = on_angles(regime.student(batch, history), x.dtype)
        teacher = on_angles(regime.teacher(batch, history), x.dtype)
        tau = (self.mean + self.std * draws.normal().double()).exp().atan()
        z, (cos, sin) = noised(x, draws.like(x), tau), cos_sin(tau)
        ramp = min(regime.global_step / self.warmup, 1.0) if self.warmup else 1.0

        flow = teacher(z, tau)
        change = self.change(regime.networks.network("student"), student, z, tau, flow)
        field = student(z, tau)
        tangent = -cos * (1 - (ramp * sin) ** 2).sqrt() * (field.detach() - flow) - ramp * cos * sin * z - change
        norm = per_sample(tangent.flatten(1).norm(dim=1))
        error = torch.where(norm.isfinite(), field - field.detach() - tangent / (norm + 0.1), 0)
        return {"scm": 100 * error.square().flatten(1).sum(1).mean(), "tangent_norm": Figure(norm.mean())}


class SCMRegime(ConsistencyRegime):
    """Consistency in continuous time: the limit of the discrete loss, through the student's exact derivative.

    Args:
        sampler: The student's steps afterwards. Training does not depend on them.
        teacher_sampler: For the comparison in validation, and for the samples of `data=prompts`.
        teacher_guidance: Diffusers' guidance scale, less 1.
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
        teacher_guidance: NonNegative = 4.0,
        scm: Scm = Scm(),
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
        scm.check(student)
        self.scm = scm
        self.needs_fp32_weights = scm.derivative != "exact"

    def losses(self, batch: LatentBatch, role: str, draws: Draws) -> Losses:
        return self.scm.terms(self, batch, *self.clean(batch, draws), draws)

    def remedies(self) -> dict[str, str]:
        remedies = super().remedies()
        return remedies | {"noise": f"regime.scm.derivative=time_difference, +experiment=dcm, or {remedies['']}"}
