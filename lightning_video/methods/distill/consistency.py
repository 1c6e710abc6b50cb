"""The base of the methods that learn on noised clean latents: discrete consistency, sCM, rCM and AnyFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lightning_video.backbones.codec import Codec
from lightning_video.backbones.inherited import inherited
from lightning_video.backbones.text import TextEncoder
from lightning_video.core.batches import Chunk, LatentBatch, Lead
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.datasets.clips import ClipData
from lightning_video.diffusion.history import HistoryWindow, Velocity
from lightning_video.diffusion.samplers import FlowSampler, Sampler, text_guided
from lightning_video.engine.role import Role
from lightning_video.methods.distill.base import DistillationRegime
from lightning_video.methods.distill.teacher_samples import TeacherSamples
from lightning_video.methods.pretrained import whole_window


class ConsistencyRegime(DistillationRegime):
    """Gives a method its clean latents, from clips or from the teacher, and its student and guided teacher."""

    def __init__(
        self,
        roles: Mapping[str, Role],
        sampler: Sampler,
        codec: Codec,
        text: TextEncoder,
        window: HistoryWindow,
        teacher_sampler: FlowSampler,
        teacher_guidance: float,
        samples_per_prompt: int | None,
        validation_steps: Sequence[int],
        **shared: Any,
    ) -> None:
        super().__init__(roles, sampler, codec, text, window, **shared)
        self.validate_also_at(validation_steps)
        self.teacher_sampler, self.teacher_scale = teacher_sampler, 1 + teacher_guidance
        self.samples_per_prompt = samples_per_prompt
        self.teacher_samples: TeacherSamples | None = None
        if roles["teacher"].optim is not None:
            raise UserError("the teacher must not train; remove its optim")

    @classmethod
    def defaults_for(cls, given: dict[str, Any], main_role: Role) -> dict[str, Any]:
        """Use history only where the weights have learnt it, and otherwise the model's published length."""
        given = {"history": bool(inherited(main_role.weights, "model.has_history"))} | given
        found = super().defaults_for(given, main_role)
        return found if given["history"] else found | whole_window(main_role.weights or "")

    @classmethod
    def fill_pretrained_arguments(cls, arguments: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """By default the teacher is the student's start, or that run's own teacher if it was distilled."""
        student = arguments["student"]
        weights = inherited(student.weights, "teacher.weights") or student.weights
        loras: Any = [*(inherited(student.weights, "teacher.base_loras") or ()), *student.base_loras]
        teacher = Role(weights=weights, base_loras=loras, frozen_dtype=student.frozen_dtype, offload=student.offload)
        return {"teacher": teacher} | arguments

    def check(self, data: ClipData) -> None:
        super().check(data)
        self.check_teacher(self.teacher_sampler, *self.roles)
        teacher = self.roles["teacher"]
        if self.history and not (teacher.checkpoint_path or inherited(teacher.weights, "model.has_history")):
            raise UserError(
                f"teacher: {teacher.weights} has not learnt history; give a history run, or set regime.history=false"
            )
        if data.has_clips and self.samples_per_prompt is not None:
            raise UserError("regime.samples_per_prompt has no effect on clips; remove it, or use data=prompts")
        variants = self.samples_per_prompt or 1
        self.teacher_samples = None if data.has_clips else TeacherSamples(self, self.teacher_sampler, variants, data)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.teacher_samples is not None and self.trainer.is_global_zero:
            self.teacher_samples.announce()

    def compared_with(self) -> tuple[str, Sampler]:
        return "teacher", self.teacher_sampler

    def remedies(self) -> dict[str, str]:
        calmer = "a lower regime.student.optim.lr"
        return {
            "": calmer,
            "oversaturation": f"a lower regime.teacher_guidance, or {calmer}",
            "mode collapse": f"more clips or regime.samples_per_prompt, a lower regime.teacher_guidance, or {calmer}",
            "blur": "more steps in regime.sampler, longer training, or DMD's term as in +experiment=rcm",
        }

    def clean(self, batch: LatentBatch, draws: Draws, latents: bool = True) -> Chunk:
        """Return clean latents and the history or picture that goes with them. Without `latents` they may be blank."""
        samples = self.teacher_samples if latents or self.history else None
        x, history = samples.chunk(batch, draws) if samples else batch.chunks[0]
        return Chunk(x, self.dropped(history, draws))

    def student(self, batch: LatentBatch, history: Lead) -> Velocity:
        return self.denoiser("student").bind(batch.text, history, reuse=False)

    def teacher(self, batch: LatentBatch, history: Lead) -> Velocity:
        """Return the guided teacher, which passes no gradient."""
        bind = self.denoiser("teacher").bind
        return torch.no_grad()(text_guided(bind, batch.text, batch.negative, history, self.teacher_scale))
