"""Autoregressive history training: stage 1 of Helios."""

from torch import Tensor

from lightning_video.core.batches import History, LatentBatch
from lightning_video.core.draws import Draws
from lightning_video.core.option import Count, Probability, described
from lightning_video.engine.role import Role
from lightning_video.models.codec import Codec
from lightning_video.models.text import TextEncoder
from lightning_video.ops.corruption import Corruption, Saturation
from lightning_video.ops.flow import FlowSchedule, add_noise
from lightning_video.ops.history import HistoryDropout, HistoryWindow
from lightning_video.ops.samplers import FlowSampler, WanSampler
from lightning_video.regimes.base import Losses
from lightning_video.regimes.flow import FlowRegime


class HistoryRegime(FlowRegime):
    """Denoise one chunk, given three tiers of earlier frames and the clip's first.

    Args:
        caption_dropout: The share of samples that get the negative prompt, which guidance needs.
        bare: The share of steps with no history tokens at all, which is how a self-rollout calls its teacher.
        history: Without it this is plain Wan fine-tuning: a chunk is a whole video, and the export a `WanPipeline`.
    """

    @described
    def __init__(
        self,
        *,
        transformer: Role,
        codec: Codec,
        text: TextEncoder,
        window: HistoryWindow = HistoryWindow(),
        schedule: FlowSchedule = FlowSchedule(),
        sampler: FlowSampler = FlowSampler(),
        dropout: HistoryDropout | None = None,
        corruption: Corruption | None = None,
        saturation: Saturation | None = None,
        caption_dropout: Probability = 0.0,
        bare: Probability = 0.0,
        history: bool = True,
        accumulate: Count = 1,
    ) -> None:
        roles = {"transformer": transformer}
        super().__init__(roles, sampler, codec, text, window, dropout, corruption, saturation, accumulate)
        self.schedule, self.caption_dropout, self.bare = schedule, caption_dropout, bare
        if not history:
            self.leave_history_out(bare=bare)
            self.sampler = WanSampler.of(sampler)

    def flow_loss(self, clean: Tensor, noise: Tensor, u: Tensor, text: Tensor, history: History | None) -> Tensor:
        sigma = self.schedule.sigma(u, clean.shape)
        path = add_noise(clean, noise, sigma)
        return self.schedule.loss(self.denoiser("transformer")(path.noisy, sigma, text, history), path.velocity, sigma)

    def losses(self, batch: LatentBatch, role: str, draws: Draws) -> Losses:
        clean, (text, history) = batch.chunks[0].latents, self.conditions(batch, draws)
        seen = None if draws.shared.random() < self.bare else history
        return {"flow": self.flow_loss(clean, draws.like(clean), self.schedule.draw(draws), text, seen).mean()}

    def held_out_loss(self, batch: LatentBatch, noise: Tensor, u: Tensor) -> Tensor:
        clean, history = batch.chunks[0]
        return self.flow_loss(clean, noise, u, batch.text, history)
