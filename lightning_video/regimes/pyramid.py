"""Coarse-to-fine training: stage 2 of Helios, after Pyramid Flow (Jin et al., 2024)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_video.core.batches import History, LatentBatch
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Probability, Whole, described
from lightning_video.engine.role import Role
from lightning_video.models.codec import Codec
from lightning_video.models.text import TextEncoder
from lightning_video.ops.corruption import Corruption, Saturation
from lightning_video.ops.flow import FlowSchedule
from lightning_video.ops.history import HistoryDropout, HistoryWindow
from lightning_video.ops.samplers import PyramidSampler
from lightning_video.regimes.base import Losses
from lightning_video.regimes.flow import FlowRegime


class PyramidRegime(FlowRegime):
    """Denoise a chunk stage by stage, each at twice the size of the one before. History stays at full size.

    Args:
        sampler: Its `pyramid` is also the one that is trained.
        items: Examples of each stage, coarse first, made from every sample. The loss is their plain mean.
        caption_dropout: The share of samples that get the negative prompt, which guidance needs.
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
        sampler: PyramidSampler = PyramidSampler(),
        items: tuple[Whole, ...] = (1, 2, 1),
        dropout: HistoryDropout | None = None,
        corruption: Corruption | None = None,
        saturation: Saturation | None = None,
        caption_dropout: Probability = 0.0,
        accumulate: Count = 1,
    ) -> None:
        roles = {"transformer": transformer}
        super().__init__(roles, sampler, codec, text, window, dropout, corruption, saturation, accumulate)
        self.pyramid, self.schedule, self.caption_dropout = sampler.pyramid, schedule, caption_dropout
        self.stages = [k for k, count in enumerate(items) for _ in range(count)]
        if len(items) != self.pyramid.stages or not self.stages:
            raise UserError(f"items={list(items)} needs a count for each of {self.pyramid.stages} stages, not all 0")
        if schedule.shift is not None:
            raise UserError("schedule.shift does not apply to pyramid training; use sampler.pyramid.shift")

    def item_loss(self, clean: Tensor, noise: Tensor, k: int, u: Tensor, text: Tensor, history: History) -> Tensor:
        item = self.pyramid.item(clean, noise, k, u)
        prediction = self.denoiser("transformer")(item.noisy, item.time, text, history)
        return self.schedule.loss(prediction, item.velocity, item.level)

    def losses(self, batch: LatentBatch, role: str, draws: Draws) -> Iterator[Losses]:
        clean, (text, history) = batch.chunks[0].latents, self.conditions(batch, draws)
        noise = draws.like(clean)
        for k in self.stages:
            loss = self.item_loss(clean, noise, k, self.schedule.draw(draws), text, history)
            yield {f"stage_{k}": loss.mean() / len(self.stages)}

    def held_out_loss(self, batch: LatentBatch, noise: Tensor, u: Tensor) -> Tensor:
        clean, history = batch.chunks[0]
        return torch.stack([self.item_loss(clean, noise, k, u, batch.text, history) for k in self.stages]).mean(0)
