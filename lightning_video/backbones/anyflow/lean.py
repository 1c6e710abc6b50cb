"""The lean pass of `AnyFlowTransformer3DModel`, which is Wan's once its layers take Wan's arguments."""

from types import MethodType
from typing import Any

from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_wan import WanAttention, WanRotaryPosEmbed
from torch import Tensor

from lightning_video.backbones.lean.blocks import make_lean
from lightning_video.backbones.wan import lean as wan


def _embed(embedder: Any, timestep: Tensor, text: Tensor, picture: None, end: Tensor) -> tuple[Any, ...]:
    """Embed both times once for each sample, where stock does so for each token."""
    layout = {"full_token_per_frame": 1}
    time, rows, *context = type(embedder).forward(embedder, timestep[:, None], end[:, None], text, picture, layout)
    return time[:, 0], rows[:, 0], *context


def _forward(
    network: Any, hidden_states: Tensor, timestep: Tensor, r_timestep: Tensor, return_dict: bool = True, **rest: Any
) -> Any:
    """Replace the stock `forward`, for frames `[B, T, C, h, w]` that share their two times."""
    result = wan.forward(network, hidden_states.transpose(1, 2), timestep[:, 0], end=r_timestep[:, 0], **rest)
    frames = result.sample.transpose(1, 2)
    return Transformer2DModelOutput(sample=frames) if return_dict else (frames,)


def make_lean_as_wan(network: Any) -> None:
    config, embedder = network.config, network.condition_embedder
    network.rope = WanRotaryPosEmbed(config.attention_head_dim, config.patch_size, config.rope_max_seq_len)
    embedder.forward = MethodType(_embed, embedder)
    for attention in (layer for block in network.blocks for layer in (block.attn1, block.attn2)):
        attention.forward = MethodType(WanAttention.forward, attention)
        for norm in (attention.norm_q, attention.norm_k):
            norm.normalized_shape = norm.dim  # its name in torch's RMSNorm
    make_lean(network, _forward)
