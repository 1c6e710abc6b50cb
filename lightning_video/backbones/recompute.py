"""Which blocks of a transformer keep their activations for the backward pass, and which compute them again."""

from typing import Any

from lightning_video.core.option import Positive, option


@option
class Recompute:
    """Recompute only the blocks whose activations do not fit a budget."""

    keep_gb: Positive  # GB of activations that the blocks may keep on each device, over all calls of one loss


class Budget:
    """A role's allowance of activations. Calls draw on it until a backward pass frees their graphs."""

    def __init__(self, setting: bool | Recompute) -> None:
        self.limit = 1e9 * setting.keep_gb if isinstance(setting, Recompute) else 0.0 if setting else float("inf")
        self.held = 0

    def take(self, blocks: int, each: int) -> int:
        """Reserve `each` bytes for as many of `blocks` blocks as fit, and return their number."""
        count = int(min(blocks, (self.limit - self.held) / each))
        self.held += count * each
        return count

    def free(self, *_: Any) -> None:
        self.held = 0


class Plan:
    """How one role runs the blocks in the lean pass."""

    def __init__(self, budget: Budget, compiled: bool, exact_padding: bool) -> None:
        self.budget, self.compiled = budget, compiled
        self.exact_padding = exact_padding  # false where dropout makes the text's padding rows differ
