"""The lean pass of `WanTransformer3DModel`: its own embeddings and output layer, around the shared blocks."""

from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor

from lightning_video.backbones.lean.blocks import Reused, as_latents, default_plan, run_blocks, trimmed
from lightning_video.backbones.recompute import Plan


def forward(
    network: Any,
    hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    return_dict: bool = True,
    text_rows: int | None = None,
    reused: Reused | None = None,
    plan: Plan | None = None,
) -> Any:
    """Takes the stock arguments, and those of `trimmed` and `run_blocks`. `timestep` has one value for each sample."""
    plan = plan or default_plan(network)
    rotary = torch.cat(network.rope(hidden_states), -1)[:, :, 0].float()
    x = network.patch_embedding(hidden_states)
    grid, x = x.shape[2:], x.flatten(2).transpose(1, 2).contiguous()

    text = trimmed(network, encoder_hidden_states, text_rows, plan)
    time, modulation, rows, _ = network.condition_embedder(timestep, text.rows)
    modulation = modulation.float().unflatten(1, (6, -1))[:, None].expand(-1, 2, -1, -1)
    x = run_blocks(network, x, text._replace(rows=rows), modulation, rotary, x.shape[1], plan, reused)

    shift, scale = (network.scale_shift_table + time[:, None]).repeat(len(x) // len(time), 1, 1).chunk(2, 1)
    x = network.proj_out((network.norm_out(x.float()) * (1 + scale) + shift).type_as(x))
    velocity = as_latents(network, x, grid, plan)
    return Transformer2DModelOutput(sample=velocity) if return_dict else (velocity,)
