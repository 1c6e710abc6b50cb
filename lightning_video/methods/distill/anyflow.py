"""AnyFlow (Gu et al., 2026): a flow map, which jumps between any two noise levels, and so takes any number of steps."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from lightning_video.backbones.anyflow.from_wan import WithSecondTime
from lightning_video.backbones.codec import Codec
from lightning_video.backbones.tangents import without_dropout
from lightning_video.backbones.text import TextEncoder
from lightning_video.core.batches import LatentBatch
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, NonNegative, Positive, Probability, Whole, described
from lightning_video.datasets.ranks import Replicas
from lightning_video.diffusion.distill import ScoreTime
from lightning_video.diffusion.flow import LEVELS, add_noise, per_sample, sample_mean, shifted
from lightning_video.diffusion.flow_map import FlowMapSampler, jumped
from lightning_video.diffusion.history import HistoryWindow
from lightning_video.diffusion.samplers import FlowSampler, Guidance
from lightning_video.engine.role import Role
from lightning_video.engine.stepping import Figure
from lightning_video.methods.base import Losses
from lightning_video.methods.distill.consistency import ConsistencyRegime
from lightning_video.methods.distill.matching import Matching, Noising, with_critic


class AnyFlowRegime(ConsistencyRegime):
    """Stage 1 learns the mean velocity between two noise levels from data. Stage 2 adds DMD on the student's jumps.

    The networks are Wan text-to-video models, which are given a second time embedding, or AnyFlow ones.

    Args:
        critic: Without one there is no stage 2.
        sampler: The student's steps afterwards. Its shift is also that of training.
        teacher_sampler: For the comparison in validation, and for the samples of `data=prompts`.
        guidance: The guidance scale that the student learns to do without, in diffusers' convention.
        step: Half the span of the central difference. It is wide, and so smooths the derivative.
        caption_dropout: The share of the flow map's samples that get the negative prompt.
        dmd_start: The first step of stage 2.
        dmd_weight: The weight of DMD's mean square.
        teacher_guidance: The teacher's guidance in stage 2: diffusers' scale, less 1.
        rollout_steps: The numbers of steps from which stage 2 draws.
        samples_per_prompt: With `data=prompts`, the teacher's samples for each; 1 by default.
        validation_steps: Further numbers of steps at which validation scores the student.
    """

    sampler: FlowMapSampler

    @described
    def __init__(
        self,
        *,
        student: Role,
        teacher: Role,
        critic: Role | None = None,
        codec: Codec,
        text: TextEncoder,
        window: HistoryWindow = HistoryWindow(),
        sampler: FlowMapSampler = FlowMapSampler(),
        teacher_sampler: FlowSampler = FlowSampler(),
        guidance: Guidance = 3.0,
        step: Annotated[float, Field(gt=0, lt=1)] = 0.005,
        caption_dropout: Probability = 0.1,
        dmd_start: Whole = 0,
        dmd_weight: Positive = 1.0,
        teacher_guidance: NonNegative = 3.0,
        rollout_steps: Annotated[tuple[Count, ...], Field(min_length=1)] = (2, 4, 8, 16, 50),
        samples_per_prompt: Count | None = None,
        validation_steps: tuple[Count, ...] = (),
        accumulate: Count = 1,
    ) -> None:
        roles = {"student": student, **({"critic": critic} if critic else {}), "teacher": teacher}
        super().__init__(
            {name: dataclasses.replace(r, model=WithSecondTime(r.model, r.weights)) for name, r in roles.items()},
            *(sampler, codec, text, window, teacher_sampler, teacher_guidance, samples_per_prompt),
            validation_steps=validation_steps,
            history=False,
            accumulate=accumulate,
        )
        self.guidance, self.step, self.caption_dropout = guidance, step, caption_dropout
        self.dmd_start, self.dmd_weight, self.rollout_steps = dmd_start, dmd_weight, rollout_steps
        self.matching = None if critic is None else Matching(self, self.teacher_scale)
        if critic is None and dmd_start:
            raise UserError(f"dmd_start={dmd_start} has no effect without a critic; set it to 0")
        self._batch = range(0)  # the sample indices of the update's global batch
        self._plain_error: Tensor | None = None  # the mean error of its first half, where that is measured ahead

    @classmethod
    def fill_pretrained_arguments(cls, arguments: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """Add a critic only if `dmd_start` asks for stage 2."""
        arguments = super().fill_pretrained_arguments(arguments, given)
        return with_critic(arguments, given) if "dmd_start" in given or arguments.get("critic") else arguments

    def updates(self, role: str, step: int) -> int:
        return step if role == "student" else max(step - self.dmd_start, 0)

    def losses(self, batch: LatentBatch, role: str, draws: Draws) -> Iterator[Losses]:
        if role == "student":
            yield self.flow_map_losses(batch, draws)
        if self.matching is None or self.global_step < self.dmd_start:
            return
        with torch.set_grad_enabled(role == "student"):
            x = self.rollout(batch, draws)
        sigma = ScoreTime().draw(draws, self.global_step, self.sampler.shift)
        at = Noising(draws.like(x), sigma, sigma)
        if role == "student":
            yield {"dmd": 2 * self.dmd_weight * self.matching.student_loss(x, at, None, batch).mean()}
        else:
            yield {"flow": self.matching.critic_loss(x, at, None, batch.text).mean()}

    # Stage 1. The first half of the global batch is plain flow matching, and the next quarter jumps to clean.

    def flow_map_losses(self, batch: LatentBatch, draws: Draws) -> Losses:
        """Scale each jump's error to the mean error of plain flow matching, so that no long jump dominates."""
        error, is_plain = self.errors(batch, draws)
        plain = self._mean_of_plain([(error, is_plain)]) if self._plain_error is None else self._plain_error
        scale = torch.where(is_plain, 1, plain / (error.detach() + 1e-5))
        return {"flow_map": (scale * error).mean(), "flow_map_error": Figure(error.mean())}

    def errors(self, batch: LatentBatch, draws: Draws, jumps: bool = True) -> tuple[Tensor, Tensor]:
        """Return each sample's weighted error, and whether it is plain. Without `jumps` only those errors hold."""
        x, _ = self.clean(batch, draws)
        place = torch.tensor([index - self._batch.start for index in draws.samples]).to(x.device, non_blocking=True)
        plain, to_clean = max(round(len(self._batch) / 2), 1), round(len(self._batch) / 4)
        end, sigma = shifted(draws.uniform(2).double().sort().values, self.sampler.shift).unbind(1)
        end = torch.where(place < plain, sigma, torch.where(place < plain + to_clean, 0, end))
        noisy, velocity = add_noise(x, draws.like(x), sigma)
        text = batch.negative.where(draws.chance(self.caption_dropout), batch.text)

        student, g, h = self.denoiser("student"), self.guidance, self.step
        target = velocity
        with torch.no_grad(), without_dropout(student.network):
            if g != 1:
                target = target - (g - 1) / g * student(noisy, sigma, batch.negative, None, end)
            if jumps:
                ahead, behind = (student(noisy + d * velocity, sigma + d, text, None, end) for d in (h, -h))
                target = target - per_sample(sigma - end).to(x) * (ahead - behind) / (2 * h * g)
        error = sample_mean((student(noisy, sigma, text, None, end) / g - target) ** 2)
        return self._weight(sigma).to(x) * error, place < plain

    def _weight(self, sigma: Tensor) -> Tensor:
        levels = shifted(torch.arange(LEVELS + 1, device=sigma.device).double() / LEVELS, self.sampler.shift)
        weights = levels * (1 - levels).clamp(min=0).sqrt()
        return (weights * LEVELS / weights.sum())[(levels - sigma[:, None]).abs().argmin(1)]

    def _mean_of_plain(self, parts: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
        error, is_plain = (torch.cat(each).detach() for each in zip(*parts, strict=True))
        sums = torch.stack([torch.where(is_plain, error, 0).sum(), is_plain.sum()])
        total, count = self.trainer.strategy.reduce(sums, reduce_op="sum")
        return total / count

    def begin_update(self, role: str, parts: Iterable[tuple[LatentBatch, Draws]]) -> None:
        """Find the global batch. If it comes in several parts, measure its plain half before any is trained on."""
        if role != "student":
            return
        parts = list(parts)
        ends = torch.tensor([-parts[0][1].samples[0], parts[-1][1].samples[-1]], device=self.device)
        first, last = self.trainer.strategy.reduce(ends, reduce_op="max").tolist()
        self._batch, self._plain_error = range(-first, last + 1), None
        if len(parts) > 1:
            needed = [draws.samples[0] - self._batch.start <= len(self._batch) // 2 for _, draws in parts]
            parts = itertools.compress(parts, self.on_any_rank(torch.tensor(needed, device=self.device)))
            with torch.no_grad():
                self._plain_error = self._mean_of_plain([self.errors(*part, jumps=False) for part in parts])

    # Stage 2.

    def rollout(self, batch: LatentBatch, draws: Draws) -> Tensor:
        """Jump to one step of a sampler, take that step, and jump to clean. Gradient passes through all three."""
        sigmas = self.sampler.with_steps(draws.shared.choice(self.rollout_steps)).sigmas
        chosen = draws.shared.randrange(len(sigmas) - 1)
        levels = dict.fromkeys([1.0, *sigmas[chosen : chosen + 2], 0.0])
        jump = self.denoiser("student").bind(batch.text, None)
        return jumped(jump, draws.like(batch.chunks[0].latents), levels)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.data is not None and self.data.step_size * Replicas.of(self.trainer).size < 2:
            raise UserError(
                "AnyFlow divides each step's samples between flow matching and jumps, and there is only one; "
                "raise data.batch_size or regime.accumulate"
            )
        if self.matching is not None:
            self.warn_if_unused("Stage 2", "dmd_start", self.dmd_start)

    def remedies(self) -> dict[str, str]:
        weaker = "a lower regime.guidance or regime.teacher_guidance"
        return super().remedies() | {
            "oversaturation": weaker,
            "mode collapse": f"a lower regime.dmd_weight, or {weaker}",
            "blur": "more regime.sampler.steps, or a longer stage 2",
        }
