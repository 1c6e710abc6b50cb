"""The base of the flow matching regimes, which fit a velocity to real chunks."""

from torch import Tensor

from lightning_video.core.batches import DataSpec, LatentBatch, Lead, Text
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.datasets.clips import ClipData
from lightning_video.methods.latent import LatentRegime

VALIDATION_LEVELS = (0.125, 0.375, 0.625, 0.875)  # values of u, the same at every validation


class FlowRegime(LatentRegime):
    allows_short_clips = True
    caption_dropout: float

    def check(self, data: ClipData) -> None:
        super().check(data)
        if not data.has_clips:
            raise UserError("data: these are prompts alone, and this experiment trains on clips; use data=folder")

    def needs(self, data: ClipData) -> DataSpec:
        needs, dropped = super().needs(data), self.text.dropped if self.caption_dropout else None
        assert needs.encoding is not None
        return needs._replace(encoding=needs.encoding._replace(dropped=dropped))

    def conditions(self, batch: LatentBatch, draws: Draws) -> tuple[Text, Lead]:
        """Return the text and history for a training step, after dropout, corruption and saturation."""
        text, dropped = batch.text, draws.chance(self.caption_dropout, 1, 1)
        if self.caption_dropout:
            text = batch.negative.where(dropped, text)
        return text, self.saturated(self.corrupted(self.dropped(batch.chunks[0].history, draws), draws), draws)

    def held_out_loss(self, batch: LatentBatch, noise: Tensor, u: Tensor) -> Tensor:
        """Return the loss of each sample, with no dropout or corruption."""
        raise NotImplementedError

    def validate(self, batch: LatentBatch, draws: Draws) -> None:
        latents = batch.chunks[0].latents
        for u in VALIDATION_LEVELS:
            self.scores.mean(
                "loss", self.held_out_loss(batch, draws.like(latents), latents.new_full(latents.shape[:1], u))
            )
        self.score_samples(self.main_role, self.sampler, batch)
