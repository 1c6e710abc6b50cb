"""The lean pass of `HeliosTransformer3DModel`: its own embeddings and output layer, around the shared blocks."""

from typing import Any

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_helios import center_down_sample_3d, pad_for_3d_conv
from torch import Tensor
from torch.nn import functional as F

from lightning_video.backbones.helios.restricted import can_cache
from lightning_video.backbones.lean.blocks import Reused, as_latents, default_plan, run_blocks, trimmed
from lightning_video.backbones.recompute import Plan
from lightning_video.backbones.sequence import Split

_SPANS = {"long": 4, "mid": 2, "short": 1}  # how many of the short tier's patches one patch of each tier spans


def _patches(network: Any, target: Tensor, history: dict[str, Tensor | None]) -> dict[str, Tensor]:
    """Embed each given history tier, and the target, as patches `[B, width, T, h, w]`."""
    patches = {}
    for tier, latents in history.items():
        if latents is not None:
            layer = getattr(network, f"patch_{tier}")
            kernel = getattr(layer, "base_layer", layer).kernel_size
            patches[tier] = layer(latents if tier == "short" else pad_for_3d_conv(latents, kernel))
    return patches | {"target": network.patch_embedding(target)}


def _rotary(network: Any, patches: dict[str, Tensor], indices: Tensor | None, of_tiers: dict[str, Any]) -> Tensor:
    tables, target = [], patches["target"]
    for tier, span in _SPANS.items():
        if tier in patches:
            table = network.rope(of_tiers[tier], *patches["short"].shape[-2:], target.device)
            tables.append(center_down_sample_3d(pad_for_3d_conv(table, (span,) * 3), span) if span > 1 else table)
    indices = torch.arange(target.shape[2], device=target.device)[None] if indices is None else indices
    tables.append(network.rope(indices, *target.shape[-2:], target.device))
    return torch.cat([table.flatten(2).transpose(1, 2) for table in tables], 1).float()


def forward(
    network: Any,
    hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    indices_hidden_states: Tensor | None = None,
    indices_latents_history_short: Tensor | None = None,
    indices_latents_history_mid: Tensor | None = None,
    indices_latents_history_long: Tensor | None = None,
    latents_history_short: Tensor | None = None,
    latents_history_mid: Tensor | None = None,
    latents_history_long: Tensor | None = None,
    return_dict: bool = True,
    text_rows: int | None = None,
    reused: Reused | None = None,
    plan: Plan | None = None,
) -> Any:
    """Replace the stock `forward`. It takes the stock arguments, and those of `trimmed` and `run_blocks`."""
    plan = plan or default_plan(network)
    history = {"long": latents_history_long, "mid": latents_history_mid, "short": latents_history_short}  # token order
    indices = indices_latents_history_long, indices_latents_history_mid, indices_latents_history_short
    if reused is not None and reused.history is None and can_cache(network):
        reused.history = {}
    patches = _patches(network, hidden_states, {} if reused and reused.history else history)
    x = torch.cat([tier.flatten(2).transpose(1, 2) for tier in patches.values()], 1).contiguous()
    grid, tables = patches["target"].shape[2:], reused.rotary if reused else {}
    if (layout := tuple(tier.shape for tier in patches.values())) not in tables:
        tables[layout] = _rotary(network, patches, indices_hidden_states, dict(zip(history, indices, strict=True)))
    del patches
    x = (split := Split.of(x, grid.numel())).own(x)

    text = trimmed(network, encoder_hidden_states, text_rows, plan)
    time, rows, embedded = network.condition_embedder(F.pad(timestep, (0, 1)), text.rows, not (reused and reused.text))
    rows = rows.float().unflatten(1, (6, -1))  # the last is that of timestep 0
    rows = torch.stack([rows[-1:].expand_as(rows[:-1]) if network.zero_history_timestep else rows[:-1], rows[:-1]], 1)
    x = run_blocks(network, x, text._replace(rows=embedded), rows, tables[layout], split, plan, reused)

    x = network.norm_out(x, time[:-1, None].repeat(len(x) // len(timestep), 1, 1), split.own_targets)
    velocity = as_latents(network, network.proj_out(x), grid, split, plan)
    return Transformer2DModelOutput(sample=velocity) if return_dict else (velocity,)
