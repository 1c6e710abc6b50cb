"""A video transformer as the function that regimes and samplers call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_video.backbones.base import Backbone, Conditions
from lightning_video.backbones.lean.blocks import Reused, is_lean
from lightning_video.core.batches import History, Text
from lightning_video.core.errors import UserError
from lightning_video.diffusion.history import HistoryWindow, Velocity


@dataclass
class Denoiser:
    """`(noisy, sigma, text, history) -> velocity`. With no history the network gets no history tokens at all.

    `text` may hold several texts for each sample, a whole batch after another. The velocity has a row for each.
    A plain tensor counts as a text with no padding.
    """

    backbone: Backbone
    call: Callable[..., Any]  # runs `network`, with the role's adapter and precision
    network: nn.Module
    window: HistoryWindow | None  # None for a model that is not shown its history

    def __call__(self, noisy: Tensor, sigma: Tensor, text: Text | Tensor, history: History | None) -> Tensor:
        return self._run(noisy, sigma, self._conditions(text, history), None)

    def bind(self, text: Text, history: History | None, reuse: bool = True) -> Velocity:
        """Fix the conditions, for a sampler. The result is valid only while the weights stay as they are.

        With `reuse`, calls without gradient compute what depends on the conditions alone once.
        """
        given, reused = self._conditions(text, history), Reused() if reuse else None
        return lambda noisy, sigma: self._run(noisy, sigma, given, None if torch.is_grad_enabled() else reused)

    def _conditions(self, text: Text | Tensor, history: History | None) -> Conditions:
        given = Conditions(
            text if isinstance(text, Text) else Text(text, text.shape[1]),
            None if history is None or self.window is None else self.window.tiered(history),
        )
        for name, value in given._asdict().items():
            if value is not None and name not in self.backbone.takes:
                raise UserError(f"{self.backbone.network_class.__name__} takes no {name}")
        return given

    def _run(self, noisy: Tensor, sigma: Tensor, given: Conditions, reused: Reused | None) -> Tensor:
        if is_lean(self.network):
            call = partial(self.call, text_rows=given.text.used, reused=reused)
            return self.backbone.velocity(call, noisy, sigma, given).to(noisy.dtype)
        texts = (given._replace(text=given.text._replace(rows=rows)) for rows in given.text.rows.split(len(noisy)))
        return torch.cat([self.backbone.velocity(self.call, noisy, sigma, each) for each in texts]).to(noisy.dtype)

    def tapped(
        self, noisy: Tensor, sigma: Tensor, text: Text | Tensor, history: History | None, blocks: Sequence[int]
    ) -> tuple[Tensor, list[Tensor]]:
        """The velocity, and the target's tokens after `blocks`, in block order, each `[B, width, T, rows, columns]`."""
        grid = (noisy.shape[2], *(side // self.backbone.patch for side in noisy.shape[3:]))
        features: list[Tensor] = []

        def keep(module: nn.Module, inputs: Any, tokens: Tensor) -> None:
            features.append(tokens)

        hooks = [self.network.get_submodule(f"blocks.{index}").register_forward_hook(keep) for index in blocks]
        try:
            velocity = self(noisy, sigma, text, history)
        finally:
            for hook in hooks:
                hook.remove()
        count = torch.Size(grid).numel()
        return velocity, [tokens[:, -count:].transpose(1, 2).unflatten(2, grid) for tokens in features]
