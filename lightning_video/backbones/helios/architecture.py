"""The size of a Helios transformer, as an option."""

import dataclasses
from typing import Any

from lightning_video.backbones.architecture import NetworkSize, Stock
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Positive, option

HELIOS = "HeliosTransformer3DModel"


@option
class Helios(NetworkSize):
    """The size of a `HeliosTransformer3DModel`, under diffusers' names. The defaults are the published 14B model's."""

    num_layers: Count = 40  # transformer blocks
    num_attention_heads: Count = 40  # heads in a block
    attention_head_dim: Count = 128  # a head's width
    ffn_dim: Count = 13824  # the feed-forward width
    in_channels: Count = 16  # the latents' channels
    text_dim: Count = 4096  # the text encoder's width
    freq_dim: Count = 256  # the width of the timestep's embedding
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
