"""The one rule that cuts history from a clip, for training, rollout and sampling alike."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_video.core.batches import Chunk, History, Lead, Text
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Probability, option

Velocity = Callable[[Tensor, Tensor], Tensor]  # (noisy, time per sample in [0, 1]) -> velocity
# A network under fixed conditions. The text may hold several for each sample; the velocity then has a row for each.
Bind = Callable[[Text, Lead | None], Velocity]


class Tiers(NamedTuple):
    long: Tensor
    mid: Tensor
    short: Tensor  # the anchor, then the newest frames


class TieredHistory(NamedTuple):
    """A history as a transformer takes it."""

    frames: Tiers
    positions: Tiers  # the index in time of each frame
    target_positions: Tensor


def over_frames(value: Tensor) -> Tensor:
    """`[B, T]` as `[B, 1, T, 1, 1]`."""
    return value[:, None, :, None, None]


@option
class HistoryWindow:
    """How many latent frames are generated at a time, and how many earlier ones each history tier holds."""

    chunk: Count = 9  # latent frames that are generated together
    long: Count = 16  # frames in the oldest and most compressed tier
    mid: Count = 2  # frames in the next
    short: Count = 1  # frames in the newest, at full detail

    def __post_init__(self) -> None:
        if not self.long >= self.mid >= self.short:
            raise UserError(f"long={self.long}, mid={self.mid} and short={self.short} must not rise in that order")

    @property
    def length(self) -> int:
        return self.long + self.mid + self.short

    @property
    def reach(self) -> int:
        """How many earlier chunks the history touches, apart from the anchor's."""
        return -(-self.length // self.chunk)

    def tiers(self, frames: Tensor, dim: int = 2) -> Tiers:
        anchor, long, mid, last = frames.split([1, self.long, self.mid, self.short], dim)
        return Tiers(long, mid, torch.cat([anchor, last], dim))

    def positions(self, device: torch.device | None = None) -> tuple[Tiers, Tensor]:
        """Frame indices of the tiers and of the target. They are the same for every chunk."""
        history, target = torch.arange(1 + self.length + self.chunk, device=device).split([1 + self.length, self.chunk])
        return self.tiers(history, dim=0), target

    def tiered(self, history: History) -> TieredHistory:
        return TieredHistory(self.tiers(history.frames), *self.positions(history.frames.device))

    def empty(self, like: Tensor) -> History:
        """No history, for chunks shaped `like` this."""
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
        """Chunk number `chunk` of clips whose chunks are joined in time, with what precedes it."""
        start = chunk * self.chunk
        target = latents[:, :, start : start + self.chunk]
        history = self.empty(target)
        if chunk:
            history = self.advance(history, latents[:, :, max(start - self.length, 0) : start], latents[:, :, :1])
        return Chunk(target, history)

    def segments(self) -> Tensor:
        """A number for each history frame; frames that share one are corrupted alike.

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
    """Hides history, so that one model learns to start from text, an image or a clip. The first hit wins."""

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
