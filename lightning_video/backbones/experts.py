"""Several transformers, each for a range of noise levels, held as one network."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn


class Experts(nn.ModuleDict):
    """Experts that the engine adapts, shards and saves as one transformer. A call names the expert to run."""

    def __init__(self, experts: Mapping[str, Any]) -> None:
        super().__init__(experts)
        first = next(iter(experts.values()))
        self._repeated_blocks, self._keep_in_fp32_modules = first._repeated_blocks, first._keep_in_fp32_modules

    def enable_gradient_checkpointing(self, function: Callable[..., Any] | None = None) -> None:
        for expert in self.values():
            expert.enable_gradient_checkpointing(function)  # type: ignore[operator]

    def forward(self, expert: str, **inputs: Any) -> Any:
        return self[expert](**inputs)
