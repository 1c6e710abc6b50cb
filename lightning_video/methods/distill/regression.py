"""ODE regression: a student learns to jump from points on a teacher's trajectory to the end of their stage."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from diffusers import HeliosScheduler
from torch import Tensor

from lightning_video.core.batches import History, Text
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Location, Positive, option
from lightning_video.diffusion.few_step import FewStepSampler, StepListSampler
from lightning_video.diffusion.flow import LEVELS, sample_mean, to_clean
from lightning_video.diffusion.history import Bind, HistoryWindow, Velocity
from lightning_video.diffusion.pyramid import TOP
from lightning_video.diffusion.samplers import Guidance, full_batch, text_guided
from lightning_video.methods.distill.self_rollout import ChunkRange


class StageTrajectory(NamedTuple):
    """The points of one sample's trajectory within one pyramid stage."""

    times: Tensor  # [N], in [0, 1]
    latents: Tensor  # [N + 1, C, T, h, w]: the solver's input at each of those, then the stage's end


Trajectory = list[list[StageTrajectory]]  # by chunk, then by stage
Student = FewStepSampler | StepListSampler  # a step list is a single stage


@option
class Pairs:
    """How the teacher's trajectories are sampled. Each is made when it is first needed, and then cached."""

    chunks: Count = 5  # chunks in a trajectory
    steps: Count = 20  # UniPC steps in each stage, besides those at the student's own times
    guidance: Guidance = 5.0  # the teacher's guidance scale, in diffusers' convention
    variants: Count = 1  # trajectories, each from other noise, for one prompt

    def _levels(self, sampler: Student, k: int, shape: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the solver's times and sigmas in stage `k`, and mark those that the student visits."""
        if isinstance(sampler, StepListSampler):
            listed, even = sampler.timesteps, (sampler.timesteps[0] * (1 - j / self.steps) for j in range(self.steps))
            both = sorted([*listed, *(t for t in even if min(abs(t - each) for each in listed) >= 5)], reverse=True)
            times, sigmas = torch.tensor(
                dataclasses.replace(sampler, timesteps=tuple(both)).grid(shape), dtype=torch.float64
            ).T
            return times, sigmas.clamp(max=TOP), torch.tensor([t in listed for t in both])
        visited, own = sampler.indices(k), torch.linspace(0, LEVELS - 1, self.steps, dtype=torch.float64)
        apart = (own[:, None] - visited).abs().amin(1) >= 1  # a step of no length would divide by zero
        indices = torch.cat([own[apart], visited]).sort().values
        return *sampler.levels(k, shape, indices), torch.isin(indices, visited)

    def _stage(
        self, velocity: Velocity, x: Tensor, sampler: Student, k: int, shape: Sequence[int]
    ) -> tuple[Tensor, list[StageTrajectory]]:
        times, sigmas, kept = self._levels(sampler, k, shape)
        scheduler = HeliosScheduler(stages=1, stage_range=[0, 1], scheduler_type="unipc")
        scheduler.set_timesteps(len(times), sigmas=sigmas.numpy())
        inputs = []
        for timestep, time in zip(scheduler.timesteps, times.tolist(), strict=True):
            inputs.append(x)
            v = velocity(x, full_batch(time, x))
            with torch.autocast(x.device.type, enabled=False):
                x = scheduler.step(v, timestep, x, return_dict=False)[0]
        latents = torch.stack([*(point for point, keep in zip(inputs, kept, strict=True) if keep), x], 1)
        return x, [StageTrajectory(times[kept], one.cpu()) for one in latents]

    @torch.no_grad()
    def sample(
        self,
        bind: Bind,
        sampler: Student,
        window: HistoryWindow,
        like: Tensor,
        texts: tuple[Text, Text],
        draws: Draws,
    ) -> list[Trajectory]:
        """Sample a teacher trajectory for each prompt. `texts` are the prompts and the negative prompts."""
        history, result = window.empty(like), [Trajectory() for _ in like]
        for number in range(self.chunks):
            velocity = text_guided(bind, *texts, history, self.guidance)
            x, stages = None, []
            for k in range(len(sampler.counts)):
                if isinstance(sampler, StepListSampler):
                    start = draws.like(like)
                else:
                    start = sampler.pyramid.start(k, x, like.shape[1:], draws)
                x, legs = self._stage(velocity, start, sampler if number else sampler.opening(), k, like.shape[1:])
                stages.append(legs)
            for trajectory, own in zip(result, zip(*stages, strict=True), strict=True):
                trajectory.append(list(own))
            assert x is not None
            history = window.advance(history, x, None if number else x[:, :, :1])
        return result


@option
class OdeRegression:
    """Regression on a teacher's trajectories."""

    weight: Positive = 1.0
    chunks: Count | ChunkRange = 3  # chunks of each trajectory that one update trains on
    pairs: Pairs | None = None  # made by the regime's ODE teacher; by default with the settings of Helios
    pairs_path: Location | None = None  # instead, a folder of the pairs that Helios's own script wrote

    def __post_init__(self) -> None:
        if self.pairs is not None and self.pairs_path is not None:
            raise UserError("pairs says how to make what pairs_path already holds; set one of them to null")
        if self.pairs_path is None and self.most > (made := (self.pairs or Pairs()).chunks):
            raise UserError(f"chunks={self.most} is more than a trajectory has; set pairs.chunks above {made}")

    @property
    def most(self) -> int:
        return self.chunks if isinstance(self.chunks, int) else self.chunks.most

    def losses(
        self,
        bind: Bind,
        text: Text,
        trajectories: Sequence[Trajectory],
        sampler: Student,
        window: HistoryWindow,
        last_only: bool,
        step: int,
        draws: Draws,
    ) -> Iterator[Tensor]:
        """Yield the per-sample loss of each chunk and stage. Together they sum to the weighted loss."""
        count = self.chunks if isinstance(self.chunks, int) else self.chunks.draw(draws.shared, step)
        ends = [torch.cat([chunk[-1].latents[-1] for chunk in own], 1)[None] for own in trajectories]
        order = draws.uniform(min(map(len, trajectories))).argsort(1)
        for numbers in order[:, :count].T.tolist():
            pasts = [window.cut(end, number).history for end, number in zip(ends, numbers, strict=True)]
            history = History(*(torch.cat(each).to(draws.device) for each in zip(*pasts, strict=True)))
            shape = (len(history.frames[0]), window.chunk, *history.frames.shape[-2:])
            for k in range(len(sampler.counts)):
                legs = [own[number][k] for own, number in zip(trajectories, numbers, strict=True)]
                picks = [
                    (leg, len(leg.times) - 1 if last_only else int(u * len(leg.times)))
                    for leg, u in zip(legs, draws.uniform().tolist(), strict=True)
                ]
                rows = [(leg.latents[j], leg.times[j], leg.latents[-1]) for leg, j in picks]
                noisy, time, end = (torch.stack(column).to(draws.device) for column in zip(*rows, strict=True))
                estimate = to_clean(noisy, bind(text, history)(noisy, time), sampler.sigma_at(k, shape, time.cpu()))
                yield self.weight * 0.5 * sample_mean((estimate - end) ** 2) / (count * len(sampler.counts))
