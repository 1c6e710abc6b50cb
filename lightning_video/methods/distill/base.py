"""The base of all distillation regimes. It compares student and teacher, and warns of a collapse."""

import logging
import math
from functools import partial
from typing import Any, ClassVar

from torch import Tensor
from tqdm.auto import tqdm

from lightning_video.core.batches import LatentBatch
from lightning_video.core.draws import Draws
from lightning_video.datasets.ranks import Replicas
from lightning_video.diffusion.samplers import Sampler
from lightning_video.engine.callbacks.checkpoints import KeepBest
from lightning_video.methods.distill.collapse import GAP, collapses, ratios
from lightning_video.methods.latent import LatentRegime
from lightning_video.scoring.clips import ColourSaturation, Diversity, MotionMagnitude, Sharpness

MAX_COMPARED_PROMPTS = 24  # the first held-out prompts, on which the student is compared with its teacher
MIN_COMPARED_SAMPLES = 6  # where there are few prompts, each gets more seeds

log = logging.getLogger(__name__)


class DistillationRegime(LatentRegime):
    """A student that learns to sample in few steps. A subclass supplies `losses` and `compared_with`.

    Validation samples from the student and the teacher on the same prompts and noise, logs their ratios and
    `val/teacher_gap`, and warns of a collapse.

    Args:
        roles: The networks, by name. The first is the student.
        sampler: The student's steps, in training and afterwards.
        history: Whether the networks continue earlier chunks, as Helios's do. False for Wan and LTX-2 as they are.
        text_only: The share of samples trained without their picture, if the model allows that. By default 0.3.
    """

    optional_scores: ClassVar[dict[str, str]] = {GAP: "held-out samples and a teacher"}

    def compared_with(self) -> tuple[str, Sampler] | None:
        """Return the teacher's role and sampler for validation, or None if there is no teacher."""
        raise NotImplementedError

    def remedies(self) -> dict[str, str]:
        """Return the advice for each kind of collapse, by name. The key "" holds the default advice."""
        return {"": f"a lower regime.{self.main_role}.optim.lr"}

    def run_defaults(self) -> dict[str, Any]:
        return {"validate_every": 200, "keep_best": KeepBest(metric=GAP)} if self.compared_with() else {}

    def validate(self, batch: LatentBatch, draws: Draws) -> None:
        self.score(self.main_role, self.sampler, batch, draws, "")
        if (teacher := self.compared_with()) and self.scores.wants_teacher:
            self.score(*teacher, batch, draws, "teacher")

    def score(self, role: str, sampler: Sampler, batch: LatentBatch, draws: Draws, subject: str) -> None:
        """Score the student's samples, or under the subject "teacher" the teacher's."""
        rows = batch.valid & (batch.sample_index < MAX_COMPARED_PROMPTS)
        compared = self.compared_with() is not None and self.on_any_rank(rows.any()[None])[0]
        pixels = self.score_samples(role, sampler, batch, subject, needed=compared)
        if compared:
            assert pixels is not None
            prompt_ids = list(map(str, batch.sample_index[rows].tolist()))
            self._measure(pixels[rows], prompt_ids, subject)
            for seed in range(1, self._seeds()):
                self._measure(self._sampled(role, sampler, batch, 1, seed)[rows], prompt_ids, subject)

    def _seeds(self) -> int:
        """Count the seeds for each prompt. It takes two or more to show that a student ignores its noise."""
        held_out = len(splits.validation) if (splits := getattr(self.data, "splits", None)) else MAX_COMPARED_PROMPTS
        if isinstance(batches := self.trainer.limit_val_batches, int) and self.data is not None:
            held_out = min(held_out, batches * self.data.validation_batch_size * Replicas.of(self.trainer).size)
        return max(math.ceil(MIN_COMPARED_SAMPLES / held_out), 2)

    def _measure(self, pixels: Tensor, prompt_ids: list[str], subject: str) -> None:
        trait = partial(self.scores.trait, subject=subject)
        trait("motion", partial(MotionMagnitude, self.clip_format.fps)).update(pixels)
        trait("saturation", ColourSaturation).update(pixels)
        trait("sharpness", Sharpness).update(pixels)
        trait("diversity", Diversity).update(pixels[:, :, : self.codec.pixel_frames(self.window.chunk)], prompt_ids)

    def conclude_validation(self) -> None:
        self.scores.add_comparison(ratios)
        if self.trainer.sanity_checking:
            if math.isfinite(self.trainer.num_sanity_val_steps):  # the teacher may have seen only some prompts
                self.scores.teacher = {}
        elif self.compared_with() and self.trainer.is_global_zero:
            when = f"At step {self.global_step}" if self.trainer.state.fn == "fit" else "On this data"
            for collapse in collapses(self.scores.values, self.remedies()):
                with tqdm.external_write_mode():  # on a line of its own, clear of the progress bar
                    log.warning("%s, %s", when, collapse)
