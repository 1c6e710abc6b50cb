"""Corrupting history in training, so that a model does not amplify its own errors in a long rollout."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from lightning_video.core.batches import History
from lightning_video.core.draws import Draws
from lightning_video.core.errors import UserError
from lightning_video.core.option import Probability, option
from lightning_video.diffusion.history import HistoryWindow, over_frames

Ratio = Annotated[float, Field(gt=0, le=1)]


def mix_noise(frames: Tensor, noise: Tensor, share: Tensor) -> Tensor:
    """Blend in `share` of noise, given per sample and frame."""
    return torch.lerp(frames, noise.to(frames), over_frames(share).to(frames))


def blur(frames: Tensor, ratio: float) -> Tensor:
    """Resize every frame by `ratio` and back."""
    size = frames.shape[-2:]
    small = [max(1, round(ratio * side)) for side in size]
    flat = F.interpolate(frames.reshape(1, -1, *size), small, mode="bilinear", antialias=True)
    return F.interpolate(flat, size, mode="bilinear", antialias=True).reshape(frames.shape)


def saturate(frames: Tensor, factor: Tensor) -> Tensor:
    """Scale each position's distance from its mean over channels by `factor`, given per sample and frame."""
    mean = frames.mean(1, keepdim=True)
    return mean + over_frames(factor) * (frames - mean)


def _replace(history: History, changed: Tensor, where: Tensor) -> History:
    """Take the `changed` frames where `where` is true. Absent frames stay zero, as they are in sampling."""
    return history._replace(frames=torch.where(over_frames(where & history.present), changed, history.frames))


@option
class Blur:
    """Blurs some of the corrupted samples by downsampling, instead of adding noise to them."""

    probability: Probability = 0.1  # share of the corrupted samples that are blurred
    min_ratio: Ratio = 0.9  # the smallest resize ratio
    max_ratio: Ratio = 1.0  # the largest resize ratio

    def __post_init__(self) -> None:
        if self.min_ratio > self.max_ratio:
            raise UserError(f"min_ratio={self.min_ratio} must not exceed max_ratio={self.max_ratio}")

    def __call__(self, frames: Tensor, sizes: list[int], draws: Draws) -> Tensor:
        """Blur `frames` in runs of the lengths in `sizes`, with one random ratio for each run."""
        ratios = self.min_ratio + (self.max_ratio - self.min_ratio) * draws.on_host().uniform(len(sizes))
        samples = [
            torch.cat([blur(part, ratio) for part, ratio in zip(sample.split(sizes, 1), row, strict=True)], 1)
            for sample, row in zip(frames, ratios.tolist(), strict=True)
        ]
        return torch.stack(samples)


@option
class Corruption:
    """Adds noise to the history frames. The model is not told how much."""

    probability: Probability = 0.9  # share of samples that are corrupted
    short: Probability = 1 / 3  # the largest share of noise in each tier; the anchor counts as short
    mid: Probability = 1 / 3  # the same for the mid tier
    long: Probability = 1 / 3  # the same for the long tier
    per: Literal["frame", "segment", "sample"] = "frame"  # what each draw of the strength applies to
    blur: Blur | None = None

    def __call__(self, history: History, window: HistoryWindow, draws: Draws) -> History:
        frame = torch.arange(1 + window.length)
        group = {"frame": frame, "segment": window.segments(), "sample": frame * 0}[self.per]
        most = [self.short] + [self.long] * window.long + [self.mid] * window.mid + [self.short] * window.short
        strength = draws.on_host().uniform(len(frame))[:, group]
        share = (strength * strength.new_tensor(most)).to(draws.device, non_blocking=True)
        changed = mix_noise(history.frames, draws.like(history.frames), share)
        if self.blur is not None:
            blurred = over_frames(draws.chance(self.blur.probability, 1))
            changed = torch.where(
                blurred, self.blur(history.frames, window.segments().bincount().tolist(), draws), changed
            )
        return _replace(history, changed, draws.chance(self.probability, 1))


@option
class Saturation:
    """Raises or lowers the contrast between channels, in each history segment but the anchor."""

    probability: Probability = 0.9  # share of segments that are altered
    low: Annotated[float, Field(ge=0, lt=0.999)] = 0.3  # the smallest factor
    high: Annotated[float, Field(gt=1.001)] = 1.7  # the largest

    def __call__(self, history: History, window: HistoryWindow, draws: Draws) -> History:
        segment = window.segments()
        count, segment = int(segment[-1]) + 1, segment.to(draws.device, non_blocking=True)
        u, lower = draws.uniform(count), draws.chance(0.5, count)
        factor = torch.where(lower, self.low + u * (0.999 - self.low), 1.001 + u * (self.high - 1.001))
        altered = draws.chance(self.probability, count)
        altered[:, 0] = False
        return _replace(history, saturate(history.frames, factor[:, segment]), altered[:, segment])


@option
class InputCorruption:
    """Adds noise or blur to the chunk that is being denoised. The training target stays clean."""

    probability: Probability = 0.9  # share of the samples that are not blurred which get noise
    most: Probability = 1 / 3  # the largest share of noise
    per: Literal["frame", "sample"] = "frame"  # what each draw of the strength applies to
    blur: Blur | None = None

    def __call__(self, latents: Tensor, draws: Draws) -> Tensor:
        strength = draws.uniform(latents.shape[2] if self.per == "frame" else 1) * draws.chance(self.probability, 1)
        changed = mix_noise(latents, draws.like(latents), self.most * strength)
        if self.blur is None:
            return changed
        blurred = self.blur(latents, [latents.shape[2]], draws)
        return torch.where(over_frames(draws.chance(self.blur.probability, 1)), blurred, changed)
