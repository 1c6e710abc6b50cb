"""diffusers' Helios transformer: its sizes, and the only code that knows how it is called."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.helios.lean import Reused, is_lean
from lightning_video.core.batches import History
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Positive, option
from lightning_video.core.padding import used_rows
from lightning_video.diffusion.flow import LEVELS
from lightning_video.diffusion.history import Denoise, HistoryWindow

HELIOS = "HeliosTransformer3DModel"
PATCH = 2  # latent positions along each side of a token


@option
class Helios:
    """The size of a `HeliosTransformer3DModel`, under diffusers' names. The defaults are the published 14B model's."""

    num_layers: Count = 40  # transformer blocks
    num_attention_heads: Count = 40  # heads in a block
    attention_head_dim: Count = 128  # a head's width
    ffn_dim: Count = 13824  # the feed-forward width
    in_channels: Count = 16  # of the latents
    text_dim: Count = 4096  # the text encoder's width
    freq_dim: Count = 256  # of the timestep's embedding
    rope_dim: tuple[Count, Count, Count] = (44, 42, 42)  # a head's width, split over time, height and width
    rope_theta: Positive = 10000.0  # the base of the rotary frequencies
    zero_history_timestep: bool = True  # history tokens are modulated as clean
    guidance_cross_attn: bool = True  # only target tokens attend to the text

    def __post_init__(self) -> None:
        if sum(self.rope_dim) != self.attention_head_dim or any(part % 2 for part in self.rope_dim):
            raise UserError(
                f"rope_dim={list(self.rope_dim)} must be even numbers that add up to "
                f"attention_head_dim={self.attention_head_dim}"
            )

    def config(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self) | {
            "_class_name": HELIOS,
            "out_channels": self.in_channels,
        }
        return Stock(fields, "transformer").config()

    def build(self) -> nn.Module:
        return Stock(self.config(), "transformer").build()


class Denoiser:
    """`(noisy, sigma, text, history) -> velocity`. With no history the network gets no history tokens at all.

    `text` may hold several texts for each sample, a whole batch after another. The velocity has a row for each.
    """

    def __init__(
        self, call: Callable[..., Any], network: nn.Module, window: HistoryWindow, history: bool = True
    ) -> None:
        self.call, self.network, self.window, self.uses_history = call, network, window, history

    def __call__(self, noisy: Tensor, sigma: Tensor, text: Tensor, history: History | None) -> Tensor:
        return self._run(noisy, sigma, text, history, None)

    def _run(
        self, noisy: Tensor, sigma: Tensor, text: Tensor, history: History | None, reused: Reused | None
    ) -> Tensor:
        inputs: dict[str, Any] = {"hidden_states": noisy, "timestep": (sigma * LEVELS).to(noisy), "return_dict": False}
        if history is not None and self.uses_history:
            indices, target = self.window.positions(noisy.device)
            inputs["indices_hidden_states"] = target[None, : noisy.shape[2]]
            for tier, frames in (
                () if reused and reused.history else self.window.tiers(history.frames)._asdict().items()
            ):
                inputs[f"latents_history_{tier}"] = frames
                inputs[f"indices_latents_history_{tier}"] = getattr(indices, tier)[None]
        if is_lean(self.network):
            (velocity,) = self.call(encoder_hidden_states=text, text_rows=used_rows(text), reused=reused, **inputs)
        else:
            velocity = torch.cat([self.call(encoder_hidden_states=own, **inputs)[0] for own in text.split(len(noisy))])
        return velocity.to(noisy.dtype)

    def with_cache(self, of_history: bool = False) -> Denoise:
        """For use while the weights stay as they are. Calls without gradient compute a text's keys and values once.

        `of_history` does the same for each history, which only a restricted model allows.
        """
        reused, last = Reused(), dict[str, Any]()

        def denoise(noisy: Tensor, sigma: Tensor, text: Tensor, history: History | None) -> Tensor:
            if torch.is_grad_enabled():
                return self(noisy, sigma, text, history)
            if text is not last.get("text"):
                reused.text.clear()
            if history is not last.get("history") or len(text) != last.get("count"):
                reused.history = {} if of_history else None
            last.update(text=text, history=history, count=len(text))
            return self._run(noisy, sigma, text, history, reused)

        return denoise

    def tapped(
        self, noisy: Tensor, sigma: Tensor, text: Tensor, history: History | None, blocks: Sequence[int]
    ) -> tuple[Tensor, list[Tensor]]:
        """The velocity, and the target's tokens after `blocks`, in block order, each `[B, width, T, h/2, w/2]`."""
        grid = (noisy.shape[2], noisy.shape[3] // PATCH, noisy.shape[4] // PATCH)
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
