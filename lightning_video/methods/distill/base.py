"""The base of all distillation regimes. It compares student and teacher, and warns of a collapse."""

import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from torch import Tensor
from tqdm.auto import tqdm

from lightning_video.backbones.base import backbone_of
from lightning_video.backbones.provenance import regime_of
from lightning_video.core.batches import LatentBatch
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError, about
from lightning_video.datasets.clips import ClipData
from lightning_video.datasets.ranks import Replicas
from lightning_video.diffusion.flow_map import FlowMapSampler
from lightning_video.diffusion.samplers import Sampler
from lightning_video.engine.callbacks.checkpoints import KeepBest
from lightning_video.methods.distill.collapse import GAP, collapses, ratios, suffixed_ratios
from lightning_video.methods.latent import SCORED_CHUNKS, LatentRegime
from lightning_video.scoring.ball import FollowsPrompt, StartSpread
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
    other_samplers: Mapping[str, Sampler] = {}  # by the suffix of their scores

    def validate_also_at(self, steps: Sequence[int]) -> None:
        """Score the student at these further numbers of steps, as in `val/diversity_ratio_at_2`."""
        sampler: Any = self.sampler
        if steps and not hasattr(sampler, "with_steps"):
            raise UserError("validation_steps needs a sampler at one size; add regime/sampler=step_list, or remove it")
        self.other_samplers = {f"at_{count}": sampler.with_steps(count) for count in steps}

    def compared_with(self) -> tuple[str, Sampler] | None:
        """Return the teacher's role and sampler for validation, or None if there is no teacher."""
        raise NotImplementedError

    def remedies(self) -> dict[str, str]:
        """Return the advice for each kind of collapse, by name. The key "" holds the default advice."""
        return {"": f"a lower regime.{self.main_role}.optim.lr"}

    def check(self, data: ClipData) -> None:
        if "end" in backbone_of(self.config_of(self.main_role)).takes and not isinstance(self.sampler, FlowMapSampler):
            raise UserError("weights: this is an AnyFlow model, which only +experiment=anyflow trains; give a Wan one")
        super().check(data)

    def check_teacher(self, sampler: Sampler, *roles: str) -> None:
        """Refuse a sampler that does not suit the teacher, and any of `roles` whose weights are a pyramid's."""
        with about("regime.teacher_sampler"):
            self.backbone(self.config_of("teacher")).sampler(sampler)
        for name in roles:
            if "pyramid" in regime_of(self.roles[name].weights).get("sampler", {}):
                key = "weights" if name == self.main_role else "teacher"
                raise UserError(f"{key}: the {name}'s weights denoise in stages, not at one size; give a history run")

    def warn_if_unused(self, what: str, key: str, start: int) -> None:
        if 0 <= self.trainer.max_steps <= start:
            log.warning("%s begins at regime.%s=%d, so this run ends before it is used.", what, key, start)

    def run_defaults(self) -> dict[str, Any]:
        return {"validate_every": 200, "keep_best": KeepBest(metric=GAP)} if self.compared_with() else {}

    def validate(self, batch: LatentBatch, draws: Draws) -> None:
        self.score(self.main_role, self.sampler, batch, draws, "")
        if (teacher := self.compared_with()) and self.scores.wants_teacher:
            self.score(*teacher, batch, draws, "teacher")
        for suffix, sampler in self.other_samplers.items():
            self._score_other(suffix, sampler, batch)

    def score(self, role: str, sampler: Sampler, batch: LatentBatch, draws: Draws, subject: str) -> None:
        """Score the student's samples, or under the subject "teacher" the teacher's."""
        rows = self._compared_rows(batch)
        pixels = self.score_samples(role, sampler, batch, subject, needed=rows is not None)
        if rows is not None:
            assert pixels is not None
            self._measure_seeds(role, sampler, batch, pixels, rows, subject)

    def _score_other(self, suffix: str, sampler: Sampler, batch: LatentBatch) -> None:
        """Score the student at another number of steps, on the same noise."""
        if (rows := self._compared_rows(batch)) is None and not self.is_demo_world:
            return
        pixels = self._sampled(self.main_role, sampler, batch, SCORED_CHUNKS)
        if self.is_demo_world:
            captions = list(itertools.compress(batch.captions, batch.valid))
            self.scores.metric(f"follows_prompt_{suffix}", FollowsPrompt).update(pixels[batch.valid], captions)
            self.scores.metric(f"start_spread_{suffix}", StartSpread).update(pixels[batch.valid])
        if rows is not None:
            self._measure_seeds(self.main_role, sampler, batch, pixels, rows, suffix)

    def _compared_rows(self, batch: LatentBatch) -> Tensor | None:
        """Mark the samples that are compared with the teacher's. It is None if no rank has any."""
        rows = batch.valid & (batch.sample_index < MAX_COMPARED_PROMPTS)
        return rows if self.compared_with() is not None and self.on_any_rank(rows.any()[None])[0] else None

    def _measure_seeds(
        self, role: str, sampler: Sampler, batch: LatentBatch, pixels: Tensor, rows: Tensor, subject: str
    ) -> None:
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
        for suffix in self.other_samplers:
            self.scores.add_comparison(partial(suffixed_ratios, suffix), suffix)
        if self.trainer.sanity_checking:
            if math.isfinite(self.trainer.num_sanity_val_steps):  # the teacher may have seen only some prompts
                self.scores.teacher = {}
        elif self.compared_with() and self.trainer.is_global_zero:
            when = f"At step {self.global_step}" if self.trainer.state.fn == "fit" else "On this data"
            for collapse in collapses(self.scores.values, self.remedies()):
                with tqdm.external_write_mode():  # on a line of its own, clear of the progress bar
                    log.warning("%s, %s", when, collapse)
