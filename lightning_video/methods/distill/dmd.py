"""Few-step distillation: stage 3 of Helios, after DMD and DMD2 (Yin et al., 2024)."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_video.backbones.codec import Codec
from lightning_video.backbones.image_encoder import ImageEncoder
from lightning_video.backbones.provenance import step_list_of
from lightning_video.backbones.text import TextEncoder
from lightning_video.core.batches import LatentBatch, Text
from lightning_video.core.building import build
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.option import Count, NonNegative, Probability, described
from lightning_video.datasets.clips import ClipData
from lightning_video.diffusion.corruption import Corruption, Saturation
from lightning_video.diffusion.distill import Decoupled, ScoreTime, distribution_matching, score_sigma
from lightning_video.diffusion.few_step import FewStepSampler, StepListSampler
from lightning_video.diffusion.flow import Shift, add_noise, sample_mean, shift_at, to_clean
from lightning_video.diffusion.history import HistoryDropout, HistoryWindow
from lightning_video.diffusion.samplers import FlowSampler, Sampler
from lightning_video.engine.networks import Heads
from lightning_video.engine.role import Role
from lightning_video.engine.stepping import Figure
from lightning_video.media.video_out import to_frames
from lightning_video.methods.base import Losses
from lightning_video.methods.distill.base import DistillationRegime
from lightning_video.methods.distill.discriminator import Discriminator
from lightning_video.methods.distill.gan import Gan
from lightning_video.methods.distill.matching import Matching, Noising, with_critic
from lightning_video.methods.distill.regression import OdeRegression
from lightning_video.methods.distill.regularizers import Consistency, Regularizer, Rollout, Smoothness
from lightning_video.methods.distill.reward import Reward
from lightning_video.methods.distill.self_rollout import SelfRollout
from lightning_video.methods.distill.simulation import Sample, Simulator
from lightning_video.methods.distill.trajectories import Trajectories, teacher_role

_LOGGED = {"adversarial", "dmd", "flow", "gan", "guidance", "loss", "ode", "r1", "r2", "reward_weight"}

log = logging.getLogger(__name__)


class DMDRegime(DistillationRegime):
    """DMD: the critic learns the score of the student's samples, and the student follows the teacher's score minus it.

    Args:
        sampler: The student's steps, in training and afterwards.
        teacher_sampler: Only for the comparison in validation.
        ratio: Critic updates for each student update.
        teacher_guidance: w in `conditional + w * (conditional - negative)`: diffusers' guidance scale, less 1.
        critic_guidance: The same for the critic.
        score_shift: The shift of both score times.
        self_rollout: Without it, every sample continues real history.
        last_step_only: Simulation takes every step of each stage, instead of stopping at a random one.
        stage_output: Score the result of a random stage, at that stage's size.
        regularizers: Further terms of the student's loss, by the names that they are logged under.
        ode: Adds ODE regression to each student update, with pairs from `ode_teacher`.
        history: Without it the networks are plain Wan models, and a chunk is a whole video.
        image_encoder: The CLIP model of Wan 2.1's I2V and FLF2V; by default the one beside the codec.
        text_only: The share of samples trained without their picture, if the model allows that. By default 0.3.
        validation_steps: Further numbers of steps at which validation scores a student with a step list.
    """

    chunks_per_sample = 2  # chunk 0 trains the student, and chunk 1 the critic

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
        sampler: FewStepSampler | StepListSampler = FewStepSampler(),
        teacher_sampler: FlowSampler = FlowSampler(),
        ratio: Count = 5,
        teacher_guidance: NonNegative = 3.0,
        critic_guidance: NonNegative = 0.0,
        student_time: ScoreTime = ScoreTime(),
        critic_time: ScoreTime = ScoreTime(),
        score_shift: Shift = None,
        self_rollout: SelfRollout | None = None,
        last_step_only: bool = False,
        stage_output: bool = False,
        decoupled: Decoupled | None = None,
        gan: Gan | None = None,
        regularizers: dict[str, Regularizer | None] | None = None,
        reward: Reward | None = None,
        ode: OdeRegression | None = None,
        ode_teacher: Role | None = None,
        history: bool = True,
        dropout: HistoryDropout | None = None,
        corruption: Corruption | None = None,
        saturation: Saturation | None = None,
        image_encoder: ImageEncoder | None = None,
        text_only: Probability | None = None,
        validation_steps: tuple[Count, ...] = (),
        accumulate: Count = 1,
    ) -> None:
        roles = {"student": student, "critic": critic, "teacher": teacher, **teacher_role(ode, ode_teacher)}
        super().__init__(
            roles,
            sampler,
            codec,
            text,
            window,
            history=history,
            dropout=dropout,
            corruption=corruption,
            saturation=saturation,
            image_encoder=image_encoder,
            text_only=text_only,
            accumulate=accumulate,
        )
        self.validate_also_at(validation_steps)
        self.teacher_sampler, self.ratio, self.score_shift = teacher_sampler, ratio, score_shift
        self.guidance = {"teacher": teacher_guidance, "critic": critic_guidance}
        self.times = {"student": student_time, "critic": critic_time}
        self.decoupled, self.reward = decoupled, reward
        self.regularizers = {name: term for name, term in (regularizers or {}).items() if term is not None}
        keep_all_graphs = any(isinstance(term, Consistency) for term in self.regularizers.values())
        self.simulator = Simulator(
            self, sampler, self_rollout, score_shift, last_step_only, stage_output, keep_all_graphs
        )
        self.discriminator = None if gan is None else Discriminator(self, gan)
        self.matching = Matching(self, *(1 if decoupled else 1 + w for w in (teacher_guidance, critic_guidance)))
        if isinstance(score_shift, float) and score_shift < 1:
            raise UserError(f"score_shift={score_shift} has no effect below 1; raise it, or set it to null")
        if self_rollout is not None:
            self_rollout.check(window)
        self.refuse_without_history(self_rollout=self_rollout)
        self.trajectories = None if ode is None else Trajectories(self, sampler, ode, last_step_only)
        self._check_combination(gan)

    def _check_combination(self, gan: Gan | None) -> None:
        chunk, staged = self.window.chunk, isinstance(self.sampler, FewStepSampler)
        kinds = {type(term) for term in self.regularizers.values()}
        several = self.simulator.always_rolls_out and self.simulator.scored_frames >= 2 * chunk
        for refused, reason in (
            (
                gan and self.simulator.scored_frames != chunk,
                f"gan compares with real chunks; set self_rollout.frames={chunk}, or gan=null",
            ),
            (
                self.decoupled and (beta := self.times["student"].beta) and self.decoupled.start < beta.steps,
                "decoupled.start comes before student_time.beta has relaxed; raise it to beta.steps or more",
            ),
            (self.simulator.stage_output and not staged, "stage_output needs a sampler with stages; remove it"),
            (
                self.simulator.stage_output and gan,
                "stage_output gives small samples, and gan needs real ones; turn one off",
            ),
            (staged and not self.history, "history=false needs a sampler at one size; add regime/sampler=step_list"),
            (
                self.decoupled and (not self.guidance["teacher"] or self.guidance["critic"]),
                "decoupled takes the teacher's guidance alone; set teacher_guidance above 0 and critic_guidance=0",
            ),
            (
                Smoothness in kinds and not (several and self.simulator.scored_frames % chunk == 0),
                f"Smoothness needs two or more whole chunks; set self_rollout={{chunks:2,frames:{2 * chunk}}}",
            ),
            (
                Consistency in kinds and max(self.simulator.sampler.opening().counts) == 1,
                "Consistency compares the steps of a stage; give a stage two or more steps, or remove it",
            ),
            (
                set(self.regularizers) & _LOGGED,
                f"regularizers may not be named {', '.join(sorted(_LOGGED))}; rename it",
            ),
        ):
            if refused:
                raise UserError(reason)

    @classmethod
    def defaults_for(cls, given: dict[str, Any], main_role: Role) -> dict[str, Any]:
        """Give a step list to a student that has one, or has no history and so cannot sample in stages."""
        if listed := step_list_of(main_role.weights):
            found = super().defaults_for({"history": listed["history"]} | given, main_role)
            return found | {"sampler": build(listed["sampler"], "regime.sampler", trust=False)}
        found = super().defaults_for(given, main_role)
        return found if found.get("history", True) else {"sampler": StepListSampler()} | found

    @classmethod
    def fill_pretrained_arguments(cls, arguments: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        return with_critic(arguments, given)

    def period(self, role: str) -> int:
        return self.ratio if role == "student" else 1

    # One step. The critic is updated at every step, and the student at every `ratio`-th.

    def losses(self, batch: LatentBatch, role: str, draws: Draws) -> Iterator[Losses]:
        if role == "critic":
            with torch.no_grad():
                sample = self.simulator.simulate(batch.chunks[1], batch.text, draws)
            yield from self.critic_losses(sample, batch.chunks[1].latents, batch.text, draws)
            return
        yield self.student_losses(self.simulator.simulate(batch.chunks[0], batch.text, draws), batch, draws)
        if self.trajectories is not None:
            yield from ({"ode": part.mean()} for part in self.trajectories.losses(batch, draws, self.global_step))

    def student_losses(self, sample: Sample, batch: LatentBatch, draws: Draws) -> Losses:
        """Noise the student's sample, and move it along the teacher's prediction minus the critic's."""
        x, pixels = self.simulator.window_of(sample, "student", draws)
        time = self.times["student"].draw(draws, self.global_step, self._shift(x))
        at = Noising(draws.like(x), time, score_sigma(time, self._shift(x)))
        losses = {"dmd": self.matching.student_loss(x, at, sample.history, batch)}
        if self.decoupled is not None:
            losses["guidance"] = self._decoupled_guidance(self.decoupled, x, sample, batch, draws)
        if self.discriminator and self.discriminator.has_started:
            fake = self._noised(x, time, draws)
            losses["adversarial"] = self.discriminator.student_loss(fake, time, batch.text, sample.history, draws)
        return self._reward_weighted(losses | self._regularized(x, sample, draws), x, pixels, batch)

    def critic_losses(self, sample: Sample, real: Tensor, text: Text, draws: Draws) -> Iterator[Losses]:
        """Train the critic by flow matching on the student's sample, with the GAN losses once they start."""
        x, history = self.simulator.window_of(sample, "critic", draws)[0], sample.history
        time = self.times["critic"].draw(draws, self.global_step, self._shift(x))
        noise, sigma = draws.like(x), score_sigma(time, self._shift(x))
        if self.discriminator and self.discriminator.has_started:
            fake, real = add_noise(x, noise, sigma), add_noise(real, noise, sigma).noisy
            yield from self.discriminator.critic_losses(fake, real, time, text, history, draws)
        else:
            yield {"flow": self.matching.critic_loss(x, Noising(noise, time, sigma), history, text).mean()}

    # Helpers of the step.

    def _shift(self, x: Tensor) -> float:
        return shift_at(self.score_shift, x.shape)

    def _noised(self, x: Tensor, time: Tensor, draws: Draws) -> Tensor:
        return add_noise(x, draws.like(x), score_sigma(time, self._shift(x))).noisy

    def _x0(self, noisy: Tensor, velocity: Tensor, time: Tensor) -> Tensor:
        return to_clean(noisy, velocity, score_sigma(time, self._shift(noisy)))

    def _decoupled_guidance(
        self, decoupled: Decoupled, x: Tensor, sample: Sample, batch: LatentBatch, draws: Draws
    ) -> Tensor:
        """Return the teacher's guidance as a separate loss term, at a separately drawn noise level."""
        shift = self._shift(x) if isinstance(self.sampler, StepListSampler) else 1.0
        highest = decoupled.highest(self.global_step, sample.exit_time)
        time = self.times["student"].draw(draws, self.global_step, shift, highest)
        noisy = self._noised(x.detach(), time, draws)
        with torch.no_grad():
            velocities = self.denoiser("teacher")(noisy, time, Text.cat([batch.text, batch.negative]), sample.history)
        prompted, negative = (self._x0(noisy, velocity, time) for velocity in velocities.chunk(2))
        return distribution_matching(x, prompted, self.guidance["teacher"] * (negative - prompted))

    def _regularized(self, x: Tensor, sample: Sample, draws: Draws) -> dict[str, Tensor]:
        def encode_last_frame(latents: Tensor) -> Tensor:
            return self.codec.encode(self.codec.decode(latents)[:, :, -1:], draws)

        rollout = Rollout(x, sample.latents, self.window.chunk, sample.consistency, encode_last_frame)
        return {name: term(rollout) for name, term in self.regularizers.items()}

    def _reward_weighted(
        self, losses: dict[str, Tensor], x: Tensor, pixels: Tensor | None, batch: LatentBatch
    ) -> Losses:
        """Average each loss over the samples, weighted by their reward if there is one."""
        if self.reward is None or self.global_step < self.reward.start:
            return {name: loss.mean() for name, loss in losses.items()}
        pixels = self.simulator.decoded(x)[:, :, : self.codec.pixel_frames(x.shape[2])] if pixels is None else pixels
        with torch.no_grad():
            weight = self.reward(to_frames(pixels).movedim(-1, 2).to(x.device), batch.captions).to(x.device)
        return {"reward_weight": Figure(weight.mean())} | {
            name: (weight * loss).mean() for name, loss in losses.items()
        }

    # Checks and validation.

    def heads(self) -> dict[str, Heads]:
        """A regime that has been shown no data only predicts, and needs no discriminator."""
        return (
            {} if self.discriminator is None or not hasattr(self, "sizes") else {"critic": self.discriminator.heads()}
        )

    def check(self, data: ClipData) -> None:
        super().check(data)
        self.has_clips = data.has_clips
        if not data.has_clips and (self.discriminator or (self.history and not self.simulator.always_rolls_out)):
            raise UserError(
                "data: prompts alone give no real history or chunks; set regime.self_rollout={chunks:1} regime.gan=null"
            )
        self.check_teacher(self.teacher_sampler, "teacher", "critic")
        if self.trajectories is not None:
            self.trajectories.check(data)
        if self.reward is not None:
            self.reward.check()
        with about("regime.gan"), torch.device("meta"):
            for heads in self.heads().values():
                heads.build()

    def on_train_start(self) -> None:
        super().on_train_start()
        for term in self.regularizers.values():
            if isinstance(term, torch.nn.Module):
                term.to(self.device)
        if self.dropout is not None and self.simulator.always_rolls_out:
            log.warning("regime.dropout acts on real history, which this self-rollout never uses.")
        if self.discriminator:
            self.warn_if_unused("The GAN", "gan.start", self.discriminator.gan.start)

    def remedies(self) -> dict[str, str]:
        calmer = "a lower regime.student.optim.lr, or a higher regime.ratio so that the critic keeps up"
        return {
            "": calmer,
            "frozen motion": f"regime/reward=motion, a higher regime.score_shift, {calmer}",
            "oversaturation": f"a lower regime.teacher_guidance, +regime/regularizers=[mean_variance], {calmer}",
            "mode collapse": f"a higher regime.score_shift, a lower regime.teacher_guidance, {calmer}",
            "blur": f"more regime.sampler.steps, the GAN (regime/gan=heads), {calmer}",
        }

    def compared_with(self) -> tuple[str, Sampler]:
        return "teacher", self.teacher_sampler

    def score(self, role: str, sampler: Sampler, batch: LatentBatch, draws: Draws, subject: str) -> None:
        if self.has_clips:
            truth, history = batch.chunks[0]
            chunk = next(self.chunks(role, sampler, history, batch.text, batch.negative, draws, fresh=False))
            self.scores.mean("chunk_error", sample_mean((chunk - truth) ** 2), subject)
        super().score(role, sampler, batch, draws, subject)
