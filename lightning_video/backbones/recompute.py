"""How much a transformer may keep for the backward pass, in place of computing it again."""

from typing import Any, Literal

import torch

from lightning_video.core.devices import free_bytes
from lightning_video.core.option import Positive, option


@option
class Recompute:
    """Keep the activations that save most time within a budget, and recompute the rest."""

    keep_gb: Positive  # GB of activations that the blocks may keep on each device, over all calls of one loss


class Budget:
    """A role's allowance of activations. Calls draw on it until a backward pass frees their graphs."""

    def __init__(self, setting: bool | Literal["auto"] | Recompute) -> None:
        self.is_automatic, self.is_unlimited = setting == "auto", not setting
        self.limit = 1e9 * setting.keep_gb if isinstance(setting, Recompute) else 0.0
        self.held = self.calls = 0

    def choose_limit(self, device: torch.device, saved: int, needed: int) -> None:
        """Allow what was `saved` elsewhere, or half of what a GPU has free beyond the bytes that are still `needed`."""
        self.limit = self.held + max(saved, (free_bytes(device) - needed) / 2)

    def take(self, count: int, each: int) -> int:
        """Reserve `each` bytes for as many of `count` things as fit, and return their number."""
        count = int(min(count, (self.limit - self.held) / each))
        self.held += count * each
        return count

    def free(self, *_: Any) -> None:
        self.held = self.calls = 0


class Plan:
    """How one role runs the blocks in the lean pass."""

    def __init__(self, budget: Budget, compiled: bool, exact_padding: bool, resident: bool = True) -> None:
        self.budget, self.compiled = budget, compiled
        self.exact_padding = exact_padding  # false where dropout makes the text's padding rows differ
        self.resident = resident  # false where a block's weights are fetched or widened for each call
