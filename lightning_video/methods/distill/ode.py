"""ODE regression, with which Helios prepares a student for distillation."""

from collections.abc import Iterator

from lightning_video.backbones.codec import Codec
from lightning_video.backbones.text import TextEncoder
from lightning_video.core.batches import LatentBatch
from lightning_video.core.draws import Draws
from lightning_video.core.option import Count, described
from lightning_video.datasets.clips import ClipData
from lightning_video.diffusion.few_step import FewStepSampler, StepListSampler
from lightning_video.diffusion.history import HistoryWindow
from lightning_video.diffusion.samplers import FlowSampler, PyramidSampler, Sampler
from lightning_video.engine.role import Role
from lightning_video.methods.base import Losses
from lightning_video.methods.distill.base import DistillationRegime
from lightning_video.methods.distill.regression import OdeRegression, Pairs
from lightning_video.methods.distill.trajectories import TEACHER, Trajectories, teacher_role


class OdeRegime(DistillationRegime):
    """At each of its few steps, the student predicts where the teacher's solver ends the pyramid stage, or the chunk.

    Of the data it uses the captions alone.

    Args:
        ode_teacher: Makes the pairs, unless `ode.pairs_path` holds them. It is a pyramid model if `sampler` has stages.
        last_step_only: Train only the last step of each stage.
        validation_steps: Further numbers of steps at which validation scores a student with a step list.
        history: Without it the networks are plain Wan models, and a chunk is a whole video.
    """

    @described
    def __init__(
        self,
        *,
        student: Role,
        codec: Codec,
        text: TextEncoder,
        ode_teacher: Role | None = None,
        ode: OdeRegression = OdeRegression(),
        window: HistoryWindow = HistoryWindow(),
        sampler: FewStepSampler | StepListSampler = FewStepSampler(),
        last_step_only: bool = False,
        validation_steps: tuple[Count, ...] = (),
        history: bool = True,
        accumulate: Count = 1,
    ) -> None:
        roles = {"student": student, **teacher_role(ode, ode_teacher)}
        super().__init__(
            roles,
            sampler,
            codec,
            text,
            window,
            history=history,
            accumulate=accumulate,
        )
        self.validate_also_at(validation_steps)
        self.trajectories = Trajectories(self, sampler, ode, last_step_only)

    def check(self, data: ClipData) -> None:
        super().check(data)
        self.trajectories.check(data)

    def losses(self, batch: LatentBatch, role: str, draws: Draws) -> Iterator[Losses]:
        return ({"ode": part.mean()} for part in self.trajectories.losses(batch, draws, self.global_step))

    def remedies(self) -> dict[str, str]:
        return {
            "": "a lower regime.student.optim.lr, or more regime.sampler.steps",
            "oversaturation": "a lower regime.ode.pairs.guidance, or a lower regime.student.optim.lr",
            "mode collapse": "more regime.ode.pairs.variants, or a lower regime.student.optim.lr",
        }

    def compared_with(self) -> tuple[str, Sampler] | None:
        if TEACHER not in self.roles:
            return None
        pairs, own = self.trajectories.ode.pairs or Pairs(), self.trajectories.sampler
        if isinstance(own, StepListSampler):
            return TEACHER, FlowSampler(steps=pairs.steps, guidance=pairs.guidance, shift=own.shift)
        pyramid, steps, shift, count = own.pyramid, (pairs.steps,) * len(own.steps), own.shift, own.count
        return TEACHER, PyramidSampler(pyramid=pyramid, steps=steps, shift=shift, count=count, guidance=pairs.guidance)
