"""The size of a Wan transformer, as an option."""

import dataclasses
from typing import Annotated, Any

from pydantic import Field

from lightning_video.backbones.architecture import NetworkSize, Stock
from lightning_video.core.option import Count, option

WAN = "WanTransformer3DModel"


@option
class Wan(NetworkSize):
    """The size of a `WanTransformer3DModel`, under diffusers' names. The defaults are those of Wan 2.1 1.3B."""

    num_layers: Count = 30  # transformer blocks
    num_attention_heads: Count = 12  # heads in a block
    attention_head_dim: Annotated[int, Field(ge=6, multiple_of=2)] = 128  # a head's width
    ffn_dim: Count = 8960  # the feed-forward width
    in_channels: Count = 16  # those of the latents; for image-to-video, twice as many and four more
    out_channels: Count = 16  # those of the latents
    text_dim: Count = 4096  # the text encoder's width
    freq_dim: Count = 256  # the width of the timestep's embedding
    expand_timesteps: bool = False  # as in TI2V-5B: a picture may take the place of the first frame
    # As in A14B: there are two experts, and the first takes the noise levels from this one up.
    boundary_ratio: Annotated[float, Field(gt=0, lt=1)] | None = None

    def config(self) -> dict[str, Any]:
        return Stock({"_class_name": WAN, **dataclasses.asdict(self)}, "transformer").config()
