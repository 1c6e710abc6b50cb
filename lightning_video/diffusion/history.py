"""Cutting history frames from a clip, in the same way for training, rollout and sampling."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_video.core.batches import Chunk, History, Lead, Text
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Probability, option

Velocity = Callable[[Tensor, Tensor], Tensor]  # (noisy, time per sample in [0, 1]) -> velocity
# Binds a network to its conditions. With several texts for each sample, the velocity has a row for each text.
Bind = Callable[[Text, Lead | None], Velocity]


class Tiers(NamedTuple):
    long: Tensor
    mid: Tensor
    short: Tensor  # the anchor, then the newest frames


class TieredHistory(NamedTuple):
    """History split into tiers, with their positions, as the transformer takes it."""

    frames: Tiers
    positions: Tiers  # the index in time of each frame
    target_positions: Tensor


def over_frames(value: Tensor) -> Tensor:
    """Reshape `[B, T]` to `[B, 1, T, 1, 1]`, to broadcast over a video."""
    return value[:, None, :, None, None]


@option
class HistoryWindow:
    """How many latent frames are generated at a time, and how many earlier ones each history tier holds."""

    chunk: Count = 9  # latent frames that are generated together
    long: Count = 16  # frames in the oldest and most compressed tier
    mid: Count = 2  # frames in the middle tier
    short: Count = 1  # frames in the newest tier, at full detail

    def __post_init__(self) -> None:
        if not self.long >= self.mid >= self.short:
            raise UserError(f"long={self.long}, mid={self.mid} and short={self.short} must not rise in that order")

    @property
    def length(self) -> int:
        return self.long + self.mid + self.short

    @property
    def reach(self) -> int:
        """The number of earlier chunks that the history spans, not counting the anchor's."""
        return math.ceil(self.length / self.chunk)

    def tiers(self, frames: Tensor, dim: int = 2) -> Tiers:
        anchor, long, mid, last = frames.split([1, self.long, self.mid, self.short], dim)
        return Tiers(long, mid, torch.cat([anchor, last], dim))

    def positions(self, device: torch.device | None = None) -> tuple[Tiers, Tensor]:
        """Return the frame indices of the tiers and of the target, which are the same for every chunk."""
        history, target = torch.arange(1 + self.length + self.chunk, device=device).split([1 + self.length, self.chunk])
        return self.tiers(history, dim=0), target

    def tiered(self, history: History) -> TieredHistory:
        return TieredHistory(self.tiers(history.frames), *self.positions(history.frames.device))

    def empty(self, like: Tensor) -> History:
        """Return an all-absent history for chunks of the shape of `like`."""
        batch, channels, _, height, width = like.shape
        frames = like.new_zeros(batch, channels, 1 + self.length, height, width)
        return History(frames, like.new_zeros(batch, 1 + self.length, dtype=torch.bool))

    def advance(self, history: History, latents: Tensor, anchor: Tensor | None = None) -> History:
        """Append `latents`, and replace the anchor if one is given. Gradient passes through."""
        frames = torch.cat([history.frames[:, :, 1:], latents], 2)[:, :, -self.length :]
        added = history.present.new_ones(len(latents), latents.shape[2])
        present = torch.cat([history.present[:, 1:], added], 1)[:, -self.length :]
        anchored = history.present[:, :1] | (anchor is not None)
        anchor = history.frames[:, :, :1] if anchor is None else anchor
        return History(torch.cat([anchor, frames], 2), torch.cat([anchored, present], 1))

    def cut(self, latents: Tensor, chunk: int) -> Chunk:
        """Cut chunk number `chunk`, and its history, from clips whose chunks are concatenated in time."""
        start = chunk * self.chunk
        target = latents[:, :, start : start + self.chunk]
        history = self.empty(target)
        if chunk:
            history = self.advance(history, latents[:, :, max(start - self.length, 0) : start], latents[:, :, :1])
        return Chunk(target, history)

    def segments(self) -> Tensor:
        """Return the segment index of each history frame. Frames of one segment are corrupted alike.

        They are the anchor, the oldest `length % chunk` frames, and each later run of `chunk` frames, the newest
        run being cut after its first `mid` frames.
        """
        runs = range(1 + self.length % self.chunk, 1 + self.length, self.chunk)
        starts = {1, *runs}
        if runs and self.mid < self.chunk:
            starts.add(runs[-1] + self.mid)
        return torch.tensor([frame in starts for frame in range(1 + self.length)]).cumsum(0)


@option
class HistoryDropout:
    """Hides history, so that one model learns to start from text, an image or a clip. The first case drawn applies."""

    t2v: Probability = 0.4  # hide all of it
    i2v: Probability = 0.1  # keep the anchor and the newest frame
    v2v: Probability = 0.4  # keep the anchor and a whole number of the newest chunks

    def __call__(self, history: History, window: HistoryWindow, draws: Draws) -> History:
        t2v, i2v, v2v = (draws.chance(p) for p in (self.t2v, self.i2v, self.v2v))
        oldest = window.length % window.chunk + window.chunk * draws.integers(window.length // window.chunk + 1)
        hidden = torch.where(i2v, window.length - 1, oldest * v2v)
        frame = torch.arange(1 + window.length, device=hidden.device)
        kept = ((frame == 0) | (frame > hidden[:, None])) & ~t2v[:, None]
        return History(history.frames * over_frames(kept), history.present & kept)
