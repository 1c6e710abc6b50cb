"""Loading the trajectories of ODE regression: sampled from a teacher and cached, or read from Helios's files."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from lightning_video.backbones.provenance import regime_of
from lightning_video.core.batches import LatentBatch, Text
from lightning_video.core.draws import Draws, seed_of
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.pickles import read_pickle
from lightning_video.datasets.clips import ClipData
from lightning_video.datasets.helios_cache import pickles_in
from lightning_video.diffusion.few_step import FewStepSampler
from lightning_video.diffusion.flow import LEVELS
from lightning_video.engine.role import Role
from lightning_video.methods.distill.regression import OdeRegression, Pairs, StageTrajectory, Student, Trajectory
from lightning_video.methods.latent import LatentRegime

TEACHER = "ode_teacher"


def teacher_role(ode: OdeRegression | None, teacher: Role | None) -> dict[str, Role]:
    """Return the teacher role that `ode` needs, if any, by its name."""
    if (ode is not None and ode.pairs_path is None) != (teacher is not None):
        raise UserError(f"{TEACHER} makes the pairs of ode; give it if ode is on and has no pairs_path, and else not")
    if teacher is not None and teacher.optim is not None:
        raise UserError(f"{TEACHER} must not train; remove its optim")
    return {} if teacher is None else {TEACHER: teacher}


def _flat(trajectory: Trajectory) -> tuple[Tensor, list[list[list[list[float]]]]]:
    layout = [[[leg.times.tolist(), list(leg.latents.shape)] for leg in chunk] for chunk in trajectory]
    return torch.cat([leg.latents.flatten() for chunk in trajectory for leg in chunk]), layout


def _unflat(values: Tensor, layout: list[list[list[list[int]]]]) -> Trajectory:
    parts = iter(values.split([torch.Size(shape).numel() for chunk in layout for _, shape in chunk]))
    return [
        [StageTrajectory(torch.tensor(times, dtype=torch.float64), next(parts).view(shape)) for times, shape in chunk]
        for chunk in layout
    ]


class Trajectories:
    def __init__(self, regime: LatentRegime, sampler: Student, ode: OdeRegression, last_only: bool) -> None:
        self.regime, self.ode, self.last_only, self.sampler = regime, ode, last_only, sampler
        self.is_staged = isinstance(sampler, FewStepSampler)
        if ode.pairs_path is not None and not self.is_staged:
            raise UserError("ode.pairs_path holds pairs of a pyramid; give the student a sampler with stages")
        if not regime.history and (self.is_staged or (ode.pairs or Pairs()).chunks > 1):
            raise UserError(
                "history=false makes one chunk at one size; add regime/sampler=step_list, and set ode.chunks=1 and "
                "ode.pairs.chunks=1"
            )

    @cached_property
    def files(self) -> list[Path]:
        with about("regime.ode.pairs_path"):
            return pickles_in(absolute(self.ode.pairs_path or ""))

    def check(self, data: ClipData) -> None:
        self.cache = data.cache
        if self.regime.pictures is not None:
            raise UserError(
                "regime.ode samples from captions alone, and this model takes a picture; use +experiment=dcm"
            )
        if self.ode.pairs_path is not None:
            self._read(self.files[0])
        elif (trained := regime_of(self.regime.roles[TEACHER].weights)) and self.is_staged != (
            "pyramid" in trained.get("sampler", {})
        ):
            fault = "at one size, not in stages; give a pyramid run, or add regime/sampler=step_list"
            fault = fault if self.is_staged else "in stages, not at one size; give a history run"
            raise UserError(f"regime.{TEACHER}: these weights denoise {fault}")

    def _read(self, path: Path) -> tuple[Trajectory, Text]:
        """Read one of Helios's pair files. Refuse it if its size or timesteps differ from the student's."""
        file, sampler, shape = read_pickle(path, "ode_latents", "prompt_embed"), self.sampler, self.regime.shape
        assert isinstance(sampler, FewStepSampler)
        trajectory = [
            [
                StageTrajectory(torch.as_tensor(leg["timesteps"]).double() / LEVELS, leg["latents"][:, 0].float())
                for leg in chunk
            ]
            for chunk in file["ode_latents"]
        ]
        found = len(trajectory[0]), *trajectory[0][-1].latents.shape[1:]
        if found != (sampler.pyramid.stages, *shape) or len(trajectory) < self.ode.most:
            raise UserError(
                f"{path} has {len(trajectory)} chunks of {found[0]} stages and shape {list(found[1:])}, and this run "
                f"needs {self.ode.most} of {sampler.pyramid.stages} and {list(shape)}; "
                "set data.size and regime.ode.chunks to match"
            )
        for k, leg in (pair for chunk in trajectory for pair in enumerate(chunk)):
            grids = [sampler.levels(k, shape, own.indices(k))[0] for own in (sampler, sampler.doubled())]
            if not any(len(grid) == len(leg.times) and (grid - leg.times).abs().max() < 1 / LEVELS for grid in grids):
                raise UserError(
                    f"{path} visits the times {(LEVELS * leg.times).round().tolist()} in stage {k}, which the student "
                    "does not; set regime.sampler's steps, shift and count to those that it was made for"
                )
        return trajectory, Text.padded(file["prompt_embed"][:1].float(), self.regime.text.length)

    def _cached_or_sampled(self, batch: LatentBatch, draws: Draws) -> list[Trajectory]:
        regime, pairs, like = self.regime, self.ode.pairs or Pairs(), batch.chunks[0].latents
        names = list(zip(batch.captions, draws.integers(pairs.variants).tolist(), strict=True))
        text, frozen = regime.text, regime.fingerprints()
        settings: tuple[object, ...] = (
            frozen[TEACHER],
            regime.networks.configs[TEACHER],
            frozen["text"],
            text.length,
            text.negative,
            text.prefix,
        )
        settings += (pairs, self.sampler, regime.window, tuple(like.shape[1:]), regime.trainer.precision)
        found = [self.cache.recall("ode", (*settings, *name)) for name in names]
        if regime.on_any_rank(torch.tensor([None in found], device=like.device))[0]:  # all ranks make the same calls
            noise = Draws(("ode",), [seed_of(*name) for name in names], like.device)
            made = pairs.sample(
                regime.denoiser(TEACHER).bind, self.sampler, regime.window, like, (batch.text, batch.negative), noise
            )
            for index in (index for index, each in enumerate(found) if each is None):
                found[index] = flat = _flat(made[index])
                self.cache.remember("ode", (*settings, *names[index]), *flat)
        return [_unflat(*each) for each in found if each is not None]

    def losses(self, batch: LatentBatch, draws: Draws, step: int) -> Iterator[Tensor]:
        """Yield the regression losses. Pairs from Helios's files use their own prompts, not the batch's."""
        if self.ode.pairs_path is None:
            trajectories, text = self._cached_or_sampled(batch, draws), batch.text
        else:
            read = [self._read(self.files[index]) for index in draws.integers(len(self.files)).tolist()]
            trajectories, text = [each for each, _ in read], Text.cat([each for _, each in read]).on(draws.device)
        bind, window = self.regime.denoiser("student").bind, self.regime.window
        return self.ode.losses(bind, text, trajectories, self.sampler, window, self.last_only, step, draws)
