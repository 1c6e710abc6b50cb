"""Rewards, which weight each sample's loss and carry no gradient."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Protocol, runtime_checkable

import torch
from pydantic import Field
from torch import Tensor

from lightning_video.core.errors import UserError, about, suggestion
from lightning_video.core.option import Positive, Whole, option

LIMIT = 5  # standardised scores are clamped to plus or minus this


@runtime_checkable
class RewardModel(Protocol):
    def __call__(self, videos: Tensor, prompts: Sequence[str]) -> Mapping[str, Tensor]:
        """Score uint8 `[B, T, 3, H, W]` videos. Return standardised scores `[B]` by name; higher is better."""


@option
class MotionReward:
    """Scores `motion`: how much more than usual the picture changes. It works against a student that freezes."""

    typical: Positive = 0.02  # the mean absolute change from frame to frame, as a share of full scale, that scores 0
    spread: Positive = 1.0  # a video with e times that change scores 1 / spread

    def __call__(self, videos: Tensor, prompts: Sequence[str]) -> Mapping[str, Tensor]:
        change = (videos.float().diff(dim=1).abs() / 255).flatten(1).mean(1)
        return {"motion": (change.clamp(min=1e-6) / self.typical).log() / self.spread}


@option
class Reward:
    """Multiplies a sample's loss by exp(the mean of its weighted scores)."""

    model: RewardModel  # any callable (videos, prompts) -> {name: scores}
    scores: Annotated[dict[str, float], Field(min_length=1)]  # the weight of each of the model's scores that counts
    start: Whole = 0  # the first step with the reward

    def __post_init__(self) -> None:
        if not all(self.scores.values()):
            raise UserError("scores has a weight of 0, which would only dilute the others; remove that score")

    def check(self) -> None:
        """Call the model's `check`, if it has one, so that bad settings fail before the run begins."""
        with about("regime.reward.model"):
            getattr(self.model, "check", lambda: None)()

    def __call__(self, videos: Tensor, prompts: Sequence[str]) -> Tensor:
        if isinstance(self.model, torch.nn.Module):
            self.model.to(videos.device).eval()
        found = self.model(videos, prompts)
        for name in self.scores.keys() - found.keys():
            raise UserError(f"regime.reward.scores: the model gives no '{name}'; {suggestion(name, found)}")
        terms = [weight * found[name].clamp(-LIMIT, LIMIT) for name, weight in self.scores.items()]
        return torch.stack(terms).mean(0).exp()
