"""diffusers' Helios transformer: its sizes, and the only code that knows how it is called."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_video.core.batches import History
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Positive, option
from lightning_video.models.architecture import Stock
from lightning_video.models.restricted import KeyValues, caching
from lightning_video.ops.flow import LEVELS
from lightning_video.ops.history import Denoise, HistoryWindow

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
            "_class_name": "HeliosTransformer3DModel",
            "out_channels": self.in_channels,
        }
        return Stock(fields, "transformer").config()

    def build(self) -> nn.Module:
        return Stock(self.config(), "transformer").build()


class Denoiser:
    """`(noisy, sigma, text, history) -> velocity`. With no history the network gets no history tokens at all."""

    def __init__(
        self, call: Callable[..., Any], network: nn.Module, window: HistoryWindow, history: bool = True
    ) -> None:
        self.call, self.network, self.window, self.uses_history = call, network, window, history

    def __call__(self, noisy: Tensor, sigma: Tensor, text: Tensor, history: History | None) -> Tensor:
        return self._run(noisy, sigma, text, history, tokens=True)

    def _run(self, noisy: Tensor, sigma: Tensor, text: Tensor, history: History | None, tokens: bool) -> Tensor:
        inputs = {}
        if history is not None and self.uses_history:
            indices, target = self.window.positions()
            inputs["indices_hidden_states"] = target[None, : noisy.shape[2]]
            for tier, frames in self.window.tiers(history.frames)._asdict().items() if tokens else ():
                inputs[f"latents_history_{tier}"] = frames
                inputs[f"indices_latents_history_{tier}"] = getattr(indices, tier)[None]
        timestep = (sigma * LEVELS).to(noisy)
        (velocity,) = self.call(
            hidden_states=noisy, timestep=timestep, encoder_hidden_states=text, return_dict=False, **inputs
        )
        return velocity.to(noisy.dtype)

    def with_cache(self) -> Denoise:
        """For sampling from a restricted model: history's keys and values are computed once for each chunk."""
        cache: KeyValues = {}
        cached_for: list[History | None] = [None]

        def denoise(noisy: Tensor, sigma: Tensor, text: Tensor, history: History | None) -> Tensor:
            if history is not cached_for[0]:
                cache.clear()
                cached_for[0] = history
            with caching(self.network, cache):
                return self._run(noisy, sigma, text, history, tokens=not cache)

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
