"""A video transformer as the function that regimes and samplers call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_video.backbones.base import Backbone, Conditions
from lightning_video.backbones.lean.blocks import Reused, all_tokens, is_lean
from lightning_video.core.batches import History, Lead, Picture, Text
from lightning_video.core.errors import UserError
from lightning_video.diffusion.flow import is_between, per_sample
from lightning_video.diffusion.history import HistoryWindow, Velocity


@dataclass
class Denoiser:
    """`(noisy, sigma, text, history) -> velocity`. With no history the network gets no history tokens at all.

    `text` may hold several texts for each sample, a whole batch after another. The velocity has a row for each.
    A plain tensor counts as a text with no padding. An image-to-video model gets its `Picture` as the history.
    """

    backbone: Backbone
    call: Callable[..., Any]  # runs `network`, with the role's adapter and precision
    network: nn.Module
    window: HistoryWindow | None  # None for a model that is not shown its history
    fps: float | None = None  # for a model that takes it
    on_any_rank: Callable[[Tensor], list[Any]] = Tensor.tolist  # ranks that share weights must call the same experts

    def __call__(
        self, noisy: Tensor, sigma: Tensor, text: Text | Tensor, history: Lead | None, end: Tensor | None = None
    ) -> Tensor:
        """With `end`, a flow map gives its mean velocity from `sigma` down to that noise level."""
        return self._run(noisy, sigma, self._conditions(text, history, end), None)

    def bind(self, text: Text, history: Lead | None, reuse: bool = True) -> Velocity:
        """Fix the conditions, for a sampler. The result is valid only while the weights stay as they are.

        With `reuse`, calls without gradient compute what depends on the conditions alone once.
        """
        given, reused = self._conditions(text, history), Reused() if reuse else None

        def velocity(noisy: Tensor, sigma: Tensor, end: Tensor | None = None) -> Tensor:
            own = given if end is None else self._conditions(text, history, end)
            return self._run(noisy, sigma, own, None if torch.is_grad_enabled() else reused)

        return velocity

    def _conditions(self, text: Text | Tensor, history: Lead | None, end: Tensor | None = None) -> Conditions:
        given = Conditions(
            text if isinstance(text, Text) else Text(text, text.shape[1]),
            self.window.tiered(history) if self.window and isinstance(history, History) else None,
            history if isinstance(history, Picture) else None,
            self.fps,
            end,
        )
        for name, value in given._asdict().items():
            if value is not None and name not in self.backbone.takes:
                raise UserError(f"this {self.backbone.network_class.__name__} takes no {name}")
        return given

    def _run(self, noisy: Tensor, sigma: Tensor, given: Conditions, reused: Reused | None) -> Tensor:
        """Where a picture is the first frame, replace that frame's velocity with the one that denoises to it."""
        if given.picture is None or not self.backbone.picture_is_first_frame:
            return self._of_experts(noisy, sigma, given, reused)
        shown = given.picture.placed(noisy)
        velocities = self._of_experts(shown, sigma, given, reused).unflatten(0, (-1, len(noisy)))
        exact = (noisy - shown) / per_sample(sigma).to(noisy).clamp(min=1e-6)
        return torch.where(given.picture.covers(noisy), exact, velocities).flatten(0, 1)

    def _of_experts(self, noisy: Tensor, sigma: Tensor, given: Conditions, reused: Reused | None) -> Tensor:
        """Give each sample the velocity of the expert for its noise level."""
        if not (experts := self.backbone.experts):
            return self._velocity(self.call, noisy, sigma, given, reused)
        chosen = {name: is_between(sigma, expert.lowest, expert.below) for name, expert in experts.items()}
        needed = self.on_any_rank(torch.stack([samples.any() for samples in chosen.values()]))
        total = noisy.new_zeros(())
        for name in (name for name, is_needed in zip(experts, needed, strict=True) if is_needed):
            velocity = self._velocity(partial(self.call, expert=name), noisy, sigma, given, reused)
            samples = chosen[name].to(noisy.device).repeat(len(velocity) // len(noisy))
            total = torch.where(per_sample(samples), velocity, total)
        return total

    def _velocity(
        self, call: Callable[..., Any], noisy: Tensor, sigma: Tensor, given: Conditions, reused: Reused | None
    ) -> Tensor:
        if is_lean(self.network):
            call = partial(call, text_rows=given.text.used, reused=reused)
            return self.backbone.velocity(call, noisy, sigma, given).to(noisy.dtype)
        texts = (given._replace(text=given.text._replace(rows=rows)) for rows in given.text.rows.split(len(noisy)))
        return torch.cat([self.backbone.velocity(call, noisy, sigma, each) for each in texts]).to(noisy.dtype)

    def with_features(
        self, noisy: Tensor, sigma: Tensor, text: Text | Tensor, history: Lead | None, blocks: Sequence[int]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the velocity, and the target tokens after each of `blocks` as `[B, width, T, rows, columns]`."""
        grid = (noisy.shape[2], *(side // self.backbone.patch for side in noisy.shape[3:]))
        seen: list[tuple[Any, Any]] = []

        def keep(module: nn.Module, inputs: Any, output: Any) -> None:
            seen.append((inputs, output))

        tapped = (self.network.get_submodule(f"{self.backbone.blocks}.{index}") for index in blocks)
        hooks = [block.register_forward_hook(keep) for block in tapped]
        try:
            velocity = self(noisy, sigma, text, history)
        finally:
            for hook in hooks:
                hook.remove()
        count, features = torch.Size(grid).numel(), [all_tokens(*each) for each in seen]
        return velocity, [tokens[:, -count:].transpose(1, 2).unflatten(2, grid) for tokens in features]
