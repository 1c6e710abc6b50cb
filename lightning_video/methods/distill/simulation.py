"""Backward simulation, which makes a DMD student's samples on real history or on its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_video.core.batches import Chunk, Lead, Text
from lightning_video.core.draws import Draws
from lightning_video.diffusion.distill import score_sigma
from lightning_video.diffusion.few_step import FewStepSampler, Simulated, StageOutput, StepListSampler
from lightning_video.diffusion.flow import Shift, shift_at
from lightning_video.methods.distill.self_rollout import SelfRollout
from lightning_video.methods.latent import LatentRegime


class Sample(NamedTuple):
    """The student's output, and the history that the teacher and critic see with it."""

    latents: Tensor  # chunks, joined in time
    history: Lead | None
    exit_time: Tensor  # [B]
    consistency: Tensor  # [B]
    reencode: bool = False


@dataclass
class Simulator:
    """Runs the student's sampler up to a random step of each stage, which alone carries gradient."""

    regime: LatentRegime
    sampler: FewStepSampler | StepListSampler
    self_rollout: SelfRollout | None
    score_shift: Shift
    last_step_only: bool
    stage_output: bool
    keep_all_graphs: bool  # the consistency loss needs gradients at every stage's exit step

    @property
    def always_rolls_out(self) -> bool:
        """Whether no sample ever continues real history."""
        return self.self_rollout is not None and self.self_rollout.probability == 1

    @property
    def scored_frames(self) -> int:
        return (self.self_rollout and self.self_rollout.frames) or self.regime.window.chunk

    def _output(self, like: Tensor, draws: Draws) -> StageOutput | None:
        if not self.stage_output:
            return None
        assert isinstance(self.sampler, FewStepSampler)
        pyramid = self.sampler.pyramid
        if (stage := draws.shared.randrange(pyramid.stages)) == pyramid.stages - 1:
            return None
        factor = shift_at(self.score_shift, (self.scored_frames, *like.shape[-2:]), pyramid.stages - 1 - stage)
        time = torch.tensor([pyramid.stage(stage).last_time], dtype=torch.float64)
        return StageOutput(stage, float(score_sigma(time, factor)))

    def simulate(self, real: Chunk, text: Text, draws: Draws) -> Sample:
        later_chunks, first_chunk = self.sampler, self.sampler.opening()
        exits = {
            sampler: [count - 1 if self.last_step_only else draws.shared.randrange(count) for count in sampler.counts]
            for sampler in dict.fromkeys([later_chunks, first_chunk])
        }
        output, self_rollout = self._output(real.latents, draws), self.self_rollout
        # With several chunks, a stage's later steps reach the sample through the history of the next chunk.
        keep_all_graphs = self.keep_all_graphs or (output is not None and self.scored_frames > self.regime.window.chunk)

        student = self.regime.denoiser(self.regime.main_role)

        def chunk(history: Lead, is_first: bool, draws: Draws = draws) -> Simulated:
            velocity = student.bind(text, self.regime.saturated(history, draws))
            sampler = first_chunk if is_first else later_chunks
            return sampler.simulate(velocity, real.latents.shape[1:], draws, exits[sampler], keep_all_graphs, output)

        # No role is in the key, so that the student's and the critic's update choose alike.
        step_rng = Draws((self.regime.seed, self.regime.global_step), ()).shared
        if self_rollout is not None and step_rng.random() < self_rollout.probability:
            count = self_rollout.count(step_rng, self.regime.global_step)
            chunks = self_rollout(
                lambda h, k: chunk(self.regime.corrupted(h, draws), k == 0), self.regime.window, real.latents, count
            )
            return self._joined(chunks, None, self_rollout.reencode)
        history = self.regime.corrupted(self.regime.dropped(real.history, draws), draws)
        if first_chunk is later_chunks:
            return self._joined([chunk(history, False)], history)
        # All ranks make the same calls, and a sample's draws do not depend on which others share its batch.
        empty = ~history.present.any(1)
        needed = self.regime.on_any_rank(torch.stack([~empty.all(), empty.any()]))
        kinds = [chunk(history, is_first, draws.branch(is_first)) for is_first in (False, True) if needed[is_first]]
        return self._joined([kinds[-1].where(empty, kinds[0])], history)

    def _joined(self, chunks: Sequence[Simulated], history: Lead | None, reencode: bool = False) -> Sample:
        latents = torch.cat([each.scored for each in chunks], 2)
        total, count = torch.stack(
            [torch.stack([each.consistency_sum, each.consistency_count]) for each in chunks]
        ).sum(0)
        frames = None if reencode else self.scored_frames
        return Sample(latents[:, :, :frames], history, chunks[-1].exit_time, total / count.clamp(min=1), reencode)

    def decoded(self, latents: Tensor) -> Tensor:
        return torch.cat([self.regime.codec.decode(chunk) for chunk in latents.split(self.regime.window.chunk, 2)], 2)

    def window_of(self, sample: Sample, role: str, draws: Draws) -> tuple[Tensor, Tensor | None]:
        """Return the latents to score, and their pixels if re-encoding had to decode them.

        A student's gradient passes straight through the re-encoding, so it sees the first or the last frames.
        """
        if not sample.reencode:
            return sample.latents, None
        pixels, frames = self.decoded(sample.latents), self.scored_frames
        spare = pixels.shape[2] - self.regime.codec.pixel_frames(frames)
        last = role == "student" and draws.shared.randrange(2)
        first = spare * last if role == "student" else draws.shared.randrange(spare + 1)
        pixels = pixels[:, :, first : first + self.regime.codec.pixel_frames(frames)]
        x = sample.latents[:, :, -frames:] if last else sample.latents[:, :, :frames]
        return x + (self.regime.codec.encode(pixels, draws) - x).detach(), pixels
