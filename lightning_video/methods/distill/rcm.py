"""rCM (Zheng et al., 2025): sCM, which keeps diversity, plus DMD, which restores detail."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from lightning_video.backbones.codec import Codec
from lightning_video.backbones.image_encoder import ImageEncoder
from lightning_video.backbones.text import TextEncoder
from lightning_video.core.batches import LatentBatch, Lead
from lightning_video.core.draws import Draws
from lightning_video.core.option import Count, NonNegative, Positive, Probability, described
from lightning_video.diffusion.angles import sigma_of
from lightning_video.diffusion.few_step import StepListSampler, estimates
from lightning_video.diffusion.flow import shifted
from lightning_video.diffusion.history import HistoryDropout, HistoryWindow
from lightning_video.diffusion.samplers import FlowSampler, full_batch
from lightning_video.engine.role import Role
from lightning_video.methods.base import Losses
from lightning_video.methods.distill.consistency import ConsistencyRegime
from lightning_video.methods.distill.matching import Matching, Noising, with_critic
from lightning_video.methods.distill.scm import Scm

BALANCED_ELEMENTS = 2.0e6  # the size of the latents at which the paper adds the two losses as they are
SIMULATION_STEPS = 4

Angle = Annotated[float, Field(gt=0, lt=math.pi / 2)]


class RCMRegime(ConsistencyRegime):
    """sCM alone for `scm.warmup` steps. Then a step updates either the student, by sCM and DMD, or the critic.

    Args:
        sampler: The student's steps afterwards. Training does not depend on them.
        teacher_sampler: For the comparison in validation, and for the samples of `data=prompts`.
        teacher_guidance: Diffusers' guidance scale, less 1.
        ratio: The student is updated at one step in this many, and the critic at the others.
        dmd_weight: DMD's gradient grows with the latents' size and sCM's does not, so by default it is the root of
            2 million over their number of values. The paper's is 1, at about that size.
        shift: Moves the uniform noise levels of simulation and scoring towards noise.
        simulation_angles: Fixed angles for the simulation's later steps, such as [1.5, 1.4, 1.0]. By default they are
            drawn, for up to 4 steps.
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
        critic: Role,
        teacher: Role,
        codec: Codec,
        text: TextEncoder,
        window: HistoryWindow = HistoryWindow(),
        sampler: StepListSampler = StepListSampler(),
        teacher_sampler: FlowSampler = FlowSampler(),
        teacher_guidance: NonNegative = 4.0,
        scm: Scm = Scm(),
        ratio: Annotated[int, Field(ge=2)] = 5,
        dmd_weight: Positive | None = None,
        shift: Positive = 5.0,
        simulation_angles: tuple[Angle, ...] | None = None,
        samples_per_prompt: Count | None = None,
        validation_steps: tuple[Count, ...] = (),
        history: bool = False,
        dropout: HistoryDropout | None = None,
        image_encoder: ImageEncoder | None = None,
        text_only: Probability | None = None,
        accumulate: Count = 1,
    ) -> None:
        super().__init__(
            {"student": student, "critic": critic, "teacher": teacher},
            *(sampler, codec, text, window, teacher_sampler, teacher_guidance, samples_per_prompt),
            validation_steps=validation_steps,
            history=history,
            dropout=dropout,
            image_encoder=image_encoder,
            text_only=text_only,
            accumulate=accumulate,
        )
        scm.check(student)
        self.scm, self.ratio, self.dmd_weight, self.shift = scm, ratio, dmd_weight, shift
        self.needs_fp32_weights = scm.derivative != "exact"
        self.angles, self.matching = simulation_angles, Matching(self, self.teacher_scale)

    @classmethod
    def fill_pretrained_arguments(cls, arguments: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        return with_critic(super().fill_pretrained_arguments(arguments, given), given)

    def updates(self, role: str, step: int) -> int:
        student = min(step, self.scm.warmup) + math.ceil(max(step - self.scm.warmup, 0) / self.ratio)
        return student if role == "student" else step - student

    def losses(self, batch: LatentBatch, role: str, draws: Draws) -> Iterator[Losses]:
        if role == "critic":
            like, history = self.clean(batch, draws, latents=False)
            with torch.no_grad():
                x = self.simulate(role, batch, like, history, draws)
            at = self._noising(x, draws)
            weight = x[0].numel() * (at.sigma**2 + (1 - at.sigma) ** 2)  # gives |x - estimate|^2 / sin^2
            yield {"flow": (weight * self.matching.critic_loss(x, at, history, batch.text)).mean()}
            return
        clean, history = self.clean(batch, draws)
        yield self.scm.terms(self, batch, clean, history, draws)
        if self.global_step >= self.scm.warmup:
            x, size = self.simulate(role, batch, clean, history, draws), clean[0].numel()
            squares = 2 * size * self.matching.student_loss(x, self._noising(x, draws), history, batch)
            yield {"dmd": (self.dmd_weight or math.sqrt(BALANCED_ELEMENTS / size)) * squares.mean()}

    def simulate(self, role: str, batch: LatentBatch, like: Tensor, history: Lead, draws: Draws) -> Tensor:
        """Sample in a number of steps that cycles with the role's updates. Only the last call has gradient."""
        most = SIMULATION_STEPS if self.angles is None else len(self.angles) + 1
        sigmas = [full_batch(1.0, like)]
        for step in range(self.updates(role, self.global_step) % most):
            sigma = self._sigma(draws) if self.angles is None else sigma_of(full_batch(self.angles[step], like))
            sigmas.append(torch.minimum(sigmas[-1], sigma))
        return estimates(self.student(batch, history), draws.like(like), sigmas, sigmas, True, draws)[-1]

    def _sigma(self, draws: Draws) -> Tensor:
        return shifted(draws.uniform().double(), self.shift)

    def _noising(self, x: Tensor, draws: Draws) -> Noising:
        sigma = self._sigma(draws)
        return Noising(draws.like(x), sigma, sigma)

    def on_train_start(self) -> None:
        super().on_train_start()
        self.warn_if_unused("DMD", "scm.warmup", self.scm.warmup)

    def remedies(self) -> dict[str, str]:
        calmer = "a lower regime.student.optim.lr, or a higher regime.ratio so that the critic keeps up"
        return {
            "": calmer,
            "oversaturation": f"a lower regime.teacher_guidance, {calmer}",
            "mode collapse": f"a lower regime.dmd_weight, {calmer}",
            "blur": "a higher regime.dmd_weight, or more steps in regime.sampler",
            "noise": f"regime.scm.derivative=time_difference, {calmer}",
        }
