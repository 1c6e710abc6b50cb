"""The base of the flow matching regimes, which fit a velocity to real chunks."""

from typing import Any

from torch import Tensor

from lightning_video.core.batches import DataSpec, LatentBatch, Lead, Text
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.datasets.clips import TRAINING_SET_LOSS, ClipData
from lightning_video.engine.role import Role
from lightning_video.methods.latent import LatentRegime
from lightning_video.methods.pretrained import whole_window

VALIDATION_LEVELS = (0.125, 0.375, 0.625, 0.875)  # values of u, the same at every validation
_WHOLE_SET = "saw_whole_set"  # in a checkpoint


class FlowRegime(LatentRegime):
    allows_short_clips = True
    caption_dropout: float
    _saw_whole_set = False

    @classmethod
    def defaults_for(cls, given: dict[str, Any], main_role: Role) -> dict[str, Any]:
        """Without history, make a chunk as long as the model's published videos."""
        found = super().defaults_for(given, main_role)
        return found if found.get("history", True) else found | whole_window(main_role.weights or "")

    def check(self, data: ClipData) -> None:
        super().check(data)
        if not data.has_clips:
            raise UserError("data: these are prompts alone, and this experiment trains on clips; use data=folder")
        self.only_stills = not self.history and all(frames == 1 for frames, *_ in data.shapes(self.needs(data)))

    def needs(self, data: ClipData) -> DataSpec:
        needs, dropped = super().needs(data), self.text.dropped if self.caption_dropout else None
        assert needs.encoding is not None
        encoding = needs.encoding._replace(dropped=dropped)
        return needs._replace(encoding=encoding, takes_masks=True, takes_small_sets_whole=self._takes_whole())

    def _takes_whole(self) -> bool:
        """Outside training, a small set is split as for `val/loss`, unless these weights have trained on one whole."""
        if self._trainer is None or self._trainer.state.fn not in ("validate", "test"):
            return True
        return self._saw_whole_set or bool(self.restored and self.restored.checkpoint().get(_WHOLE_SET))

    def on_train_start(self) -> None:
        super().on_train_start()
        self._saw_whole_set |= self.loss_name == TRAINING_SET_LOSS

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[_WHOLE_SET] = self._saw_whole_set

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._saw_whole_set |= checkpoint.get(_WHOLE_SET, False)

    def conditions(self, batch: LatentBatch, draws: Draws) -> tuple[Text, Lead]:
        """Return the text and history for a training step, after dropout, corruption and saturation."""
        text, dropped = batch.text, draws.chance(self.caption_dropout, 1, 1)
        if self.caption_dropout:
            text = batch.negative.where(dropped, text)
        return text, self.saturated(self.corrupted(self.dropped(batch.chunks[0].history, draws), draws), draws)

    @property
    def loss_name(self) -> str:
        """The name of validation's loss, which says if it is of clips that are also trained on."""
        return TRAINING_SET_LOSS if isinstance(self.data, ClipData) and self.data.scores_training_set else "loss"

    def held_out_loss(self, batch: LatentBatch, noise: Tensor, u: Tensor) -> Tensor:
        """Return the loss of each sample, with no dropout or corruption."""
        raise NotImplementedError

    def validate(self, batch: LatentBatch, draws: Draws) -> None:
        latents = batch.chunks[0].latents
        for u in VALIDATION_LEVELS:
            self.scores.mean(
                self.loss_name, self.held_out_loss(batch, draws.like(latents), latents.new_full(latents.shape[:1], u))
            )
        self.score_samples(self.main_role, self.sampler, batch)
