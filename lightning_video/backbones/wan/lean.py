"""The lean pass of `WanTransformer3DModel`: its own embeddings and output layer, around the shared blocks."""

from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor

from lightning_video.backbones.lean.blocks import Reused, as_latents, default_plan, run_blocks, trimmed
from lightning_video.backbones.lean.fused import modulated
from lightning_video.backbones.recompute import Plan
from lightning_video.backbones.sequence import Split


def forward(
    network: Any,
    hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_image: Tensor | None = None,
    return_dict: bool = True,
    text_rows: int | None = None,
    reused: Reused | None = None,
    plan: Plan | None = None,
    **embedded_too: Tensor,
) -> Any:
    """Replace the stock `forward`. It takes the stock arguments, and those of `trimmed` and `run_blocks`.

    A timestep for each token may have two values in a sample: one for the first frame, and one for the rest.
    """
    plan = plan or default_plan(network)
    rotary = torch.cat(network.rope(hidden_states), -1)[:, :, 0].float()
    x = network.patch_embedding(hidden_states)
    grid, x = x.shape[2:], x.flatten(2).transpose(1, 2).contiguous()
    first = grid[1:].numel() if timestep.ndim == 2 and grid[0] > 1 else 0  # the tokens with a timestep of their own
    timestep = timestep.view(len(x), -1)
    timesteps = torch.stack([timestep[:, 0], timestep[:, -1]], 1) if first else timestep[:, :1]

    text = trimmed(network, encoder_hidden_states, text_rows, plan)
    time, rows, embedded, picture = network.condition_embedder(
        timesteps.flatten(), text.rows, encoder_hidden_states_image, **embedded_too
    )
    time, rows = (each.unflatten(0, timesteps.shape).expand(-1, 2, -1).float() for each in (time, rows))
    text, split = text._replace(rows=embedded, picture=picture), Split.of(x, x.shape[1] - first)
    x = split.own(x)
    x = run_blocks(network, x, text, rows.unflatten(2, (6, -1)), rotary, split, plan, reused, targets_only=False)

    shift, scale = (network.scale_shift_table + time[:, :, None]).repeat(len(x) // len(time), 1, 1, 1).unbind(2)
    x = network.proj_out(modulated(x, 1 + scale, shift, split.own_past, network.norm_out.eps))
    velocity = as_latents(network, x, grid, split, plan)
    return Transformer2DModelOutput(sample=velocity) if return_dict else (velocity,)
