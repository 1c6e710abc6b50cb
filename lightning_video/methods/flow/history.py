"""Autoregressive history training: stage 1 of Helios."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_video.backbones.base import Expert, backbone_of
from lightning_video.backbones.codec import Codec
from lightning_video.backbones.image_encoder import ImageEncoder
from lightning_video.backbones.text import TextEncoder
from lightning_video.core.batches import LatentBatch, Lead, Picture, Text
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Probability, described
from lightning_video.datasets.clips import ClipData
from lightning_video.diffusion.corruption import Corruption, InputCorruption, Saturation
from lightning_video.diffusion.flow import FlowSchedule, add_noise, sample_mean, shift_at
from lightning_video.diffusion.history import HistoryDropout, HistoryWindow
from lightning_video.diffusion.samplers import FlowSampler
from lightning_video.engine.role import Role
from lightning_video.methods.base import Losses
from lightning_video.methods.flow.base import FlowRegime
from lightning_video.methods.flow.experts import only
from lightning_video.methods.flow.recycling import Banks, Errors, Recycling, errors_of


class HistoryRegime(FlowRegime):
    """Denoise one chunk, given three tiers of earlier frames and the clip's first.

    Args:
        caption_dropout: The share of samples whose caption is replaced by `text.dropped`, which guidance needs.
        bare: The share of steps with no history tokens at all, which is how a self-rollout calls its teacher.
        history: Without it this is plain Wan fine-tuning: a chunk is a whole video, and the export a `WanPipeline`.
        experts: Which of a model's two experts train. Each step gives each of them the batch, at its own noise levels.
        image_encoder: The CLIP model of Wan 2.1's I2V and FLF2V; by default the one beside the codec.
        text_only: The share of samples trained without their picture, if the model allows that. By default 0.3.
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
        input_corruption: InputCorruption | None = None,
        recycling: Recycling | None = None,
        caption_dropout: Probability = 0.0,
        bare: Probability = 0.0,
        history: bool = True,
        experts: Literal["both", "high", "low"] = "both",
        image_encoder: ImageEncoder | None = None,
        text_only: Probability | None = None,
        accumulate: Count = 1,
    ) -> None:
        roles = {"transformer": transformer if experts == "both" else only(transformer, experts)}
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
        self.experts = experts
        self.schedule, self.caption_dropout, self.bare = schedule, caption_dropout, bare
        self.input_corruption, self.recycling = input_corruption, recycling
        self.banks: Banks = {}
        self._errors: list[Errors] = []  # collected over the micro-batches of the current step
        if recycling and (corruption or input_corruption):
            raise UserError(
                "recycling takes the place of both corruptions; set corruption and input_corruption to null"
            )
        self.refuse_without_history(bare=bare)

    def check(self, data: ClipData) -> None:
        if self.experts != "both" and not backbone_of(self.main_config()).experts:
            raise UserError(f"regime.experts={self.experts} is for a model with two experts; remove it")
        super().check(data)
        if self.recycling and (self.trained_experts() or self.pictures):
            raise UserError("regime.recycling is for a text-to-video model with one transformer; remove it")
        self._check_noise_range()

    def _check_noise_range(self) -> None:
        if (wanted := self.schedule.noise_range) is None:
            return
        self.schedule.sigma(torch.zeros(1), self.shape)  # refuses a range that is never drawn
        for name, expert in self.trained_experts().items():
            if not len(self.schedule.quantiles(self.shape, expert.lowest, expert.below)):
                raise UserError(
                    f"regime.schedule.noise_range={list(wanted)} has no level of the {name} expert; widen it, or set "
                    f"regime.experts={'low' if name == 'high' else 'high'}"
                )

    def trained_experts(self) -> dict[str, Expert]:
        experts = backbone_of(self.main_config()).experts
        return {name: expert for name, expert in experts.items() if self.experts in (name, "both")}

    def _velocity(self, seen: Tensor, noise: Tensor, sigma: Tensor, text: Text, history: Lead | None) -> Tensor:
        return self.denoiser("transformer")(add_noise(seen, noise, sigma).noisy, sigma, text, history)

    def _loss(
        self, prediction: Tensor, target: Tensor, sigma: Tensor, history: Lead | None, mask: Tensor | None = None
    ) -> Tensor:
        """Return the loss of each sample, leaving out a first frame that the picture supplies."""
        if not (isinstance(history, Picture) and backbone_of(self.main_config()).picture_is_first_frame):
            return self.schedule.loss(prediction, target, sigma, mask)
        generated = ~history.covers(target)
        loss = self.schedule.loss(prediction * generated, target * generated, sigma, mask)
        return loss / sample_mean(generated.float())

    def flow_loss(
        self, clean: Tensor, noise: Tensor, sigma: Tensor, text: Text, history: Lead | None, mask: Tensor | None = None
    ) -> Tensor:
        return self._loss(self._velocity(clean, noise, sigma, text, history), noise - clean, sigma, history, mask)

    def losses(self, batch: LatentBatch, role: str, draws: Draws) -> Losses | Iterator[Losses]:
        if not (experts := self.trained_experts()):
            return {"flow": self._training_loss(batch, None, draws)}
        return ({f"flow_{name}": self._training_loss(batch, own, draws.branch(name))} for name, own in experts.items())

    def _training_loss(self, batch: LatentBatch, expert: Expert | None, draws: Draws) -> Tensor:
        clean, (text, kept) = batch.chunks[0].latents, self.conditions(batch, draws)
        history, noise = None if draws.shared.random() < self.bare else kept, draws.like(clean)
        if expert is None:
            sigma = self.schedule.sigma(self.schedule.draw(draws), clean.shape)
        else:
            sigma = self.schedule.between(draws.uniform(), clean.shape, expert.lowest, expert.below)
        seen = clean if self.input_corruption is None else self.input_corruption(clean, draws)
        if self.recycling is not None:
            assert not isinstance(history, Picture)
            bins = self.recycling.bin_of(sigma, shift_at(self.schedule.shift, clean.shape))
            seen, noise, history, spared = self.recycling.inject(
                self.banks, clean, noise, history, bins, self.window, draws
            )
        prediction = self._velocity(seen, noise, sigma, text, history)
        if self.recycling is not None:
            self._errors.append(
                Errors(*errors_of(prediction, noise - clean, sigma), bins, spared.long(), batch.sample_index)
            )
        return self._loss(prediction, noise - clean, sigma, history, *batch.masks).mean()

    def training_step(self, batch: LatentBatch, batch_idx: int) -> None:
        """Train, then store the errors of all ranks, so that the banks are equal and are saved only once."""
        super().training_step(batch, batch_idx)
        if self.recycling is not None:
            own, self._errors = map(torch.cat, zip(*self._errors, strict=True)), []
            gathered = (self.trainer.strategy.all_gather(each).view(-1, *each.shape) for each in own)
            errors = Errors(*(each[:: self.networks.hooks.sequence].flatten(0, 1) for each in gathered))
            self.recycling.store(self.banks, errors, Draws((self.seed, self.global_step, "recycling"), ()).shared)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["error_banks"] = self.banks

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        banks = checkpoint.get("error_banks", {})
        self.banks = {key: [[error.clone() for error in each] for each in bank] for key, bank in banks.items()}

    def held_out_loss(self, batch: LatentBatch, noise: Tensor, u: Tensor) -> Tensor:
        clean, history = batch.chunks[0]
        if not (experts := self.trained_experts()):
            return self.flow_loss(clean, noise, self.schedule.sigma(u, clean.shape), batch.text, history, *batch.masks)
        losses = []
        for name, expert in experts.items():
            sigma = self.schedule.between(u, clean.shape, expert.lowest, expert.below)
            losses.append(self.flow_loss(clean, noise, sigma, batch.text, history, *batch.masks))
            self.scores.mean(f"{self.loss_name}_{name}", losses[-1])
        return torch.stack(losses).mean(0)
