"""Autoregressive history training: stage 1 of Helios."""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from functools import partial
from typing import Any

from torch import Tensor

from lightning_video.core.batches import History, LatentBatch
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.core.option import Count, Probability, described
from lightning_video.core.video_out import to_frames
from lightning_video.data.clips import ClipData
from lightning_video.engine.role import Role
from lightning_video.models.codec import TIME_STRIDE, Codec, pixel_frames
from lightning_video.models.text import TextEncoder
from lightning_video.models.wan import HISTORY_PATCHES, WAN, wan_config
from lightning_video.ops.corruption import Corruption, Saturation
from lightning_video.ops.flow import FlowSchedule, add_noise
from lightning_video.ops.history import HistoryDropout, HistoryWindow
from lightning_video.ops.samplers import FlowSampler, Sampler, WanSampler, guided
from lightning_video.regimes.base import Losses
from lightning_video.regimes.flow import FlowRegime
from lightning_video.regimes.latent import PromptRequest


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
        self.schedule, self.caption_dropout, self.bare, self.history = schedule, caption_dropout, bare, history
        if not history:
            self.sampler = WanSampler(**{field.name: getattr(sampler, field.name) for field in fields(sampler)})
            unused = {"dropout": dropout, "corruption": corruption, "saturation": saturation, "bare": bare}
            if names := [name for name, value in unused.items() if value]:
                raise UserError(
                    f"history=false leaves {', '.join(names)} unused; turn them off, as +experiment=wan does"
                )
            if lora := transformer.lora:
                for target in set(lora.targets or ()) & set(HISTORY_PATCHES):
                    raise UserError(f"history=false leaves the LoRA on {target} unused; remove it from lora.targets")

    def check(self, data: ClipData) -> None:
        super().check(data)
        if not self.history:
            with about("regime.history=false"):
                wan_config(self.config_of("transformer"))

    def flow_loss(self, clean: Tensor, noise: Tensor, u: Tensor, text: Tensor, history: History | None) -> Tensor:
        sigma, history = self.schedule.sigma(u, clean.shape), history if self.history else None
        path = add_noise(clean, noise, sigma)
        return self.schedule.loss(self.denoiser("transformer")(path.noisy, sigma, text, history), path.velocity, sigma)

    def losses(self, batch: LatentBatch, role: str, draws: Draws) -> Losses:
        clean, (text, history) = batch.chunks[0].latents, self.conditions(batch, draws)
        seen = None if draws.shared.random() < self.bare else history
        return {"flow": self.flow_loss(clean, draws.like(clean), self.schedule.draw(draws), text, seen).mean()}

    def held_out_loss(self, batch: LatentBatch, noise: Tensor, u: Tensor) -> Tensor:
        clean, history = batch.chunks[0]
        return self.flow_loss(clean, noise, u, batch.text, history)

    # Without history.

    def _whole(self, text: Tensor, negative: Tensor, shape: tuple[int, ...], draws: Draws) -> Tensor:
        call = partial(self.denoiser("transformer"), history=None)
        velocity = guided(partial(call, text=text), partial(call, text=negative), self.sampler.guidance)
        return self.sampler.sample(velocity, shape, draws)

    def chunks(
        self,
        role: str,
        sampler: Sampler,
        history: History,
        text: Tensor | Iterable[Tensor],
        negative: Tensor,
        draws: Draws,
    ) -> Iterator[Tensor]:
        if self.history:
            return super().chunks(role, sampler, history, text, negative, draws)
        _, channels, _, height, width = history.frames.shape
        first = text if isinstance(text, Tensor) else next(iter(text))
        return iter([self._whole(first, negative, (channels, self.window.chunk, height, width), draws)])

    def check_request(self, request: PromptRequest) -> None:
        super().check_request(request)
        if not self.history and (request.input is not None or not isinstance(request.prompt, str)):
            raise UserError("a model without history makes a whole video from one prompt; remove input and script")

    def stream(self, request: PromptRequest) -> Iterator[Tensor]:
        if self.history:
            return super().stream(request)
        self.codec.device = self.text.device = self.device
        (channels, _, height, width), frames = self.shape, request.frames or pixel_frames(self.window.chunk)
        shape, draws = (
            (channels, 1 - (1 - frames) // TIME_STRIDE, height, width),
            Draws((request.seed, "generate"), [0], self.device),
        )
        latents = self._whole(self.embedded(request.prompts()[0]), self.embedded(self.text.negative), shape, draws)
        return iter(to_frames(self.codec.decode(latents))[0, :frames])

    def stock_class(self) -> str:
        return super().stock_class() if self.history else WAN

    def stock_arguments(self) -> dict[str, Any]:
        arguments = super().stock_arguments()
        if not self.history:
            del arguments["history_sizes"], arguments["num_latent_frames_per_chunk"]
            arguments["num_frames"] = pixel_frames(self.window.chunk)
        return arguments
