"""Few-step distillation: stage 3 of Helios, after DMD and DMD2 (Yin et al., 2024)."""

import logging
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_video.core.batches import Chunk, History, LatentBatch
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.option import Count, NonNegative, described
from lightning_video.data.clips import ClipData
from lightning_video.engine.networks import Heads
from lightning_video.engine.role import Role
from lightning_video.models.codec import Codec
from lightning_video.models.gan_heads import GanHeads
from lightning_video.models.helios import PATCH
from lightning_video.models.provenance import regime_of
from lightning_video.models.text import TextEncoder
from lightning_video.ops.corruption import Corruption, Saturation
from lightning_video.ops.distill import ScoreTime, distribution_matching, score_sigma
from lightning_video.ops.flow import Shift, add_noise, sample_mean, shift_factor, to_clean, token_count
from lightning_video.ops.gan import Gan
from lightning_video.ops.history import HistoryDropout, HistoryWindow
from lightning_video.ops.rollout import SelfRollout
from lightning_video.ops.samplers import FewStepSampler, FlowSampler, Sampler, guided
from lightning_video.regimes.base import Losses
from lightning_video.regimes.latent import LatentRegime

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    """The student's output, and the history that the teacher and critic see with it."""

    latents: Tensor
    history: History | None


class DMDRegime(LatentRegime):
    """The critic learns the student's distribution, and the student moves from the critic's towards the teacher's.

    Args:
        sampler: The student's steps, in training and afterwards.
        teacher_sampler: Only for the comparison in validation.
        ratio: Critic updates for each student update.
        teacher_guidance: w in `conditional + w * (conditional - negative)`: diffusers' guidance scale, less 1.
        critic_guidance: The same for the critic.
        score_shift: The shift of both score times.
        self_rollout: Without it, every sample continues real history.
    """

    picks = 2  # one for each update
    sampler: FewStepSampler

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
        sampler: FewStepSampler = FewStepSampler(),
        teacher_sampler: FlowSampler = FlowSampler(),
        ratio: Count = 5,
        teacher_guidance: NonNegative = 3.0,
        critic_guidance: NonNegative = 0.0,
        student_time: ScoreTime = ScoreTime(),
        critic_time: ScoreTime = ScoreTime(),
        score_shift: Shift = None,
        self_rollout: SelfRollout | None = None,
        gan: Gan | None = None,
        dropout: HistoryDropout | None = None,
        corruption: Corruption | None = None,
        saturation: Saturation | None = None,
        accumulate: Count = 1,
    ) -> None:
        roles = {"student": student, "critic": critic, "teacher": teacher}
        super().__init__(roles, sampler, codec, text, window, dropout, corruption, saturation, accumulate)
        self.teacher_sampler, self.ratio, self.self_rollout, self.gan = teacher_sampler, ratio, self_rollout, gan
        self.guidance = {"teacher": teacher_guidance, "critic": critic_guidance}
        self.times, self.score_shift = {"student": student_time, "critic": critic_time}, score_shift
        if critic.optim is None or teacher.optim is not None:
            raise UserError("the critic must train and the teacher must not; give an optim to the critic alone")
        if isinstance(score_shift, float) and score_shift < 1:
            raise UserError(f"score_shift={score_shift} has no effect below 1; raise it, or set it to null")
        if (
            self_rollout is not None
            and self_rollout.last_chunk_only
            and not 1 < self_rollout.scored(window) < self_rollout.chunks
        ):
            raise UserError(
                "self_rollout.last_chunk_only needs frames of more than one chunk, and more chunks than that"
            )
        if critic.ema is not None:
            raise UserError("critic.ema would never be used; remove it")
        if self_rollout is not None and (frames := self_rollout.frames or window.chunk) != window.chunk:
            if self_rollout.chunks < (needed := self_rollout.scored(window)):
                raise UserError(f"self_rollout.frames={frames} needs self_rollout.chunks={needed} or more")
            if gan is not None:
                raise UserError(f"gan compares with real chunks; set self_rollout.frames={window.chunk}, or gan=null")

    def period(self, role: str) -> int:
        return self.ratio if role == "student" else 1

    def losses(self, batch: LatentBatch, role: str, draws: Draws) -> Losses:
        if role == "student":
            return self.student_losses(self.simulate(batch.chunks[0], batch.text, draws), batch, draws)
        with torch.no_grad():
            sample = self.simulate(batch.chunks[1], batch.text, draws)
        return self.critic_losses(sample, batch.chunks[1].latents, batch.text, draws)

    def simulate(self, real: Chunk, text: Tensor, draws: Draws) -> Sample:
        exits = [draws.shared.randrange(steps) for steps in self.sampler.steps]

        def chunk(history: History) -> Tensor:
            velocity = partial(self.denoiser("student"), text=text, history=self.saturated(history, draws))
            return self.sampler.simulate(velocity, real.latents.shape[1:], draws, exits)

        choice = Draws((self.seed, self.global_step), ()).shared.random()  # one for both updates
        if self.self_rollout is not None and choice < self.self_rollout.probability:
            return Sample(self.self_rollout(lambda h: chunk(self.corrupted(h, draws)), self.window, real.latents), None)
        history = self.corrupted(self.dropped(real.history, draws), draws)
        return Sample(chunk(history), history)

    def _level(self, role: str, sample: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """The time that the score networks are told, and the sigma that goes with it."""
        factor = shift_factor(self.score_shift, token_count(sample.shape))
        time = self.times[role].draw(draws, self.global_step, factor)
        return time, score_sigma(time, factor)

    def student_losses(self, sample: Sample, batch: LatentBatch, draws: Draws) -> Losses:
        x, history = sample
        time, sigma = self._level("student", x, draws)
        with torch.no_grad():
            noisy, clean = add_noise(x, draws.like(x), sigma).noisy, {}
            for role, guidance in self.guidance.items():
                call = partial(self.denoiser(role), history=history)
                velocity = guided(partial(call, text=batch.text), partial(call, text=batch.negative), 1 + guidance)
                clean[role] = to_clean(noisy, velocity(noisy, time), sigma)
        losses = {"dmd": distribution_matching(x, clean["teacher"], clean["critic"])}
        if self.gan is not None and self.global_step >= self.gan.start:
            fake = add_noise(x, draws.like(x), sigma).noisy
            losses["adversarial"] = self.gan.generator_loss(
                lambda y: self.judge(y, time, batch.text, history)[1], fake, draws
            )
        return losses

    def critic_losses(self, sample: Sample, real: Tensor, text: Tensor, draws: Draws) -> Losses:
        x, history = sample
        time, sigma = self._level("critic", x, draws)
        noise = draws.like(x)
        fake = add_noise(x, noise, sigma)
        gan = self.gan if self.gan is not None and self.global_step >= self.gan.start else None
        if gan is None or gan.crop:
            velocity, logits = self.denoiser("critic")(fake.noisy, time, text, history), None
        else:
            velocity, logits = self.judge(fake.noisy, time, text, history)
        losses = {"flow": ((velocity - fake.velocity) ** 2).mean()}
        if gan is not None:
            real = add_noise(real, noise, sigma).noisy
            losses |= gan.critic_losses(
                lambda y: self.judge(y, time, text, history)[1], fake.noisy, real, draws, logits
            )
        return losses

    def judge(self, noisy: Tensor, time: Tensor, text: Tensor, history: History | None) -> tuple[Tensor, Tensor]:
        """The critic's velocity, and its heads' logits."""
        assert self.gan is not None
        velocity, features = self.denoiser("critic").tapped(noisy, time, text, history, self.gan.blocks)
        return velocity, self.networks.heads["critic"]([velocity] * self.gan.final + features)

    def heads(self) -> dict[str, Heads]:
        if self.gan is None:
            return {}
        config, (channels, frames, *_) = self.config_of("critic"), self.shape
        height, width = (min(sides) // self.codec.stride for sides in zip(*self.sizes, strict=True))  # of any bucket
        if self.gan.crop:
            height, width = height // 2, width // 2
        inputs = [(channels, frames, height, width)] * self.gan.final
        for block in self.gan.blocks:
            if block >= config["num_layers"]:
                raise UserError(f"blocks names block {block}, but the critic's are 0 to {config['num_layers'] - 1}")
            tokens = config["num_attention_heads"] * config["attention_head_dim"]
            inputs.append((tokens, frames, height // PATCH, width // PATCH))
        return {"critic": Heads(partial(GanHeads, inputs, self.gan.width), self.gan.start)}

    def check(self, data: ClipData) -> None:
        super().check(data)
        for name in ("teacher", "critic"):
            if "pyramid" in regime_of(self.roles[name].weights).get("sampler", {}):
                raise UserError(f"teacher: the {name}'s weights denoise in stages, not at one size; give a history run")
        with about("regime.gan"), torch.device("meta"):
            for heads in self.heads().values():
                heads.build()

    def on_train_start(self) -> None:
        if self.gan is not None and 0 <= self.trainer.max_steps <= self.gan.start:
            log.warning("The GAN begins at regime.gan.start=%d, so this run ends before it is used.", self.gan.start)

    def validate(self, batch: LatentBatch, draws: Draws) -> None:
        self._score("student", self.sampler, batch, draws, "")
        if self.scores.at_start:
            self._score("teacher", self.teacher_sampler, batch, draws, "teacher")

    def _score(self, role: str, sampler: Sampler, batch: LatentBatch, draws: Draws, subject: str) -> None:
        truth, history = batch.chunks[0]
        chunk = next(self.chunks(role, sampler, history, batch.text, batch.negative, draws))
        self.scores.mean("chunk_error", sample_mean((chunk - truth) ** 2), subject)
        self.score_samples(role, sampler, batch, subject)
