"""Coarse-to-fine training: stage 2 of Helios, after Pyramid Flow (Jin et al., 2024)."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from lightning_video.backbones.codec import Codec
from lightning_video.backbones.text import TextEncoder
from lightning_video.core.batches import History, LatentBatch, Lead, Text
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Probability, Whole, described
from lightning_video.diffusion.corruption import Corruption, InputCorruption, Saturation
from lightning_video.diffusion.flow import FlowSchedule
from lightning_video.diffusion.history import HistoryDropout, HistoryWindow
from lightning_video.diffusion.pyramid import Item
from lightning_video.diffusion.samplers import PyramidSampler
from lightning_video.engine.role import Role
from lightning_video.methods.base import Losses
from lightning_video.methods.flow.base import FlowRegime


class PyramidRegime(FlowRegime):
    """Denoise a chunk stage by stage, each at twice the size of the one before. History stays at full size.

    Args:
        sampler: Its `pyramid` is also the one that is trained.
        items: Examples of each stage, coarse first, made from every sample. The loss is their plain mean.
        packed: The items of a stage share one network call. That takes more memory, and changes no value.
        one_item: Train one of the items at each step, which estimates the same loss.
        caption_dropout: The share of samples whose caption is replaced by `text.dropped`, which guidance needs.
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
        packed: bool = False,
        one_item: bool = False,
        dropout: HistoryDropout | None = None,
        corruption: Corruption | None = None,
        saturation: Saturation | None = None,
        input_corruption: InputCorruption | None = None,
        caption_dropout: Probability = 0.0,
        accumulate: Count = 1,
    ) -> None:
        roles = {"transformer": transformer}
        super().__init__(
            roles,
            sampler,
            codec,
            text,
            window,
            history=True,
            dropout=dropout,
            corruption=corruption,
            saturation=saturation,
            accumulate=accumulate,
        )
        self.pyramid, self.schedule, self.caption_dropout = sampler.pyramid, schedule, caption_dropout
        self.stages = [k for k, count in enumerate(items) for _ in range(count)]
        self.packed, self.one_item, self.input_corruption = packed, one_item, input_corruption
        if packed and one_item:
            raise UserError("one_item leaves nothing to pack; turn packed or one_item off")
        if len(items) != self.pyramid.stages or not self.stages:
            raise UserError(f"items={list(items)} needs a count for each of {self.pyramid.stages} stages, not all 0")
        if schedule.shift is not None:
            raise UserError("schedule.shift does not apply to pyramid training; use sampler.pyramid.shift")
        if schedule.noise_range is not None:
            raise UserError("schedule.noise_range does not apply to pyramid stages, which have their own; use items")

    def item_loss(self, items: Sequence[Item], text: Text, history: Lead, mask: Tensor | None = None) -> Tensor:
        """Return the losses `[items, samples]` of one stage's items, from a single network call."""
        item = Item(*map(torch.cat, zip(*items, strict=True)))
        if len(items) > 1:
            text, history = Text.cat([text] * len(items)), History(*(torch.cat([x] * len(items)) for x in history))
            mask = None if mask is None else torch.cat([mask] * len(items))
        prediction = self.denoiser("transformer")(item.noisy, item.time, text, history)
        return self.schedule.loss(prediction, item.velocity, item.level, mask).view(len(items), -1)

    def losses(self, batch: LatentBatch, role: str, draws: Draws) -> Iterator[Losses]:
        clean, (text, history) = batch.chunks[0].latents, self.conditions(batch, draws)
        noise, stages = draws.like(clean), [draws.shared.choice(self.stages)] if self.one_item else self.stages
        corrupt = None if self.input_corruption is None else partial(self.input_corruption, draws=draws)
        for k, count in Counter(stages).items() if self.packed else [(k, 1) for k in stages]:
            items = [self.pyramid.item(clean, noise, k, self.schedule.draw(draws), corrupt) for _ in range(count)]
            loss = self.item_loss(items, text, history, *batch.masks).mean(1).sum() / len(stages)
            yield {"flow" if self.one_item else f"stage_{k}": loss}

    def held_out_loss(self, batch: LatentBatch, noise: Tensor, u: Tensor) -> Tensor:
        clean, history = batch.chunks[0]
        items = [self.pyramid.item(clean, noise, k, u) for k in self.stages]
        return torch.cat([self.item_loss([item], batch.text, history, *batch.masks) for item in items]).mean(0)
