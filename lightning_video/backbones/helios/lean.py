"""A leaner pass through the stock Helios transformer: the same modules and results, for less work and memory.

Modulation is two rows for each sample instead of one for each token. The text's padding is one row, which attention
counts as many. The last block updates the target alone. Several texts for one input share the first self-attention.
"""

import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from diffusers import HeliosTransformer3DModel
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_helios import center_down_sample_3d, pad_for_3d_conv
from torch import Tensor, nn
from torch.fx.experimental import _config as fx_config
from torch.nn import functional as F

from lightning_video.backbones.base import Plan
from lightning_video.backbones.helios.activations import block_bytes
from lightning_video.backbones.helios.attention import KeyCache, Keys, SelfAttention, TextAttention, text_keys
from lightning_video.backbones.helios.fused import gated, modulated, rms_normed
from lightning_video.backbones.recompute import Budget

_TIERS = {"long": 4, "mid": 2, "short": 1}  # in token order, with how many of the short tier's patches one spans
_MOST_GRAPHS = 64  # torch's own limit is 8


class Reused:
    """What calls without gradient hand on to each other, as long as the text and the weights stay the same."""

    def __init__(self) -> None:
        self.text: KeyCache = {}
        self.history: KeyCache | None = None  # only restricted attention allows it
        self.rotary: dict[tuple[Any, ...], Tensor] = {}


def _update(
    block: Any,
    x: Tensor,
    keys: Keys,
    bias: Tensor | None,
    rows: Tensor,
    rotary: Tensor,
    past: int,
    target_only: bool,
    history: KeyCache | None,
) -> Tensor:
    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (block.scale_shift_table + rows).unbind(2)
    normed = modulated(x, 1 + scale, shift, past, block.norm1.eps)
    attended = block.attn1(normed, None, None, rotary, x.shape[1] - past, target_only=target_only, cache=history)
    if target_only:
        x, past = x[:, past:], 0
    x = gated(x, attended, gate, past)
    if (copies := len(keys[0]) // len(x)) > 1:
        x, ffn_shift, ffn_scale, ffn_gate = (each.repeat(copies, 1, 1) for each in (x, ffn_shift, ffn_scale, ffn_gate))

    unread, reading = x.split([past, x.shape[1] - past], 1) if past and block.guidance_cross_attn else (None, x)
    reading = reading.contiguous()
    reading = reading + block.attn2(block.norm2(reading), keys, bias)
    x = reading if unread is None else torch.cat([unread, reading], 1)
    return gated(x, block.ffn(modulated(x, 1 + ffn_scale, ffn_shift, past, block.norm3.eps)), ffn_gate, past)


@cache
def _compiled_update() -> Callable[..., Tensor]:
    """One function for all blocks of all networks, for any number of samples, tokens and text rows."""
    compiled = torch.compile(_update, dynamic=True, fullgraph=True)

    def update(*arguments: Any) -> Tensor:
        with (
            # Sizes that are equal in the first call need not stay so.
            fx_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS, specialize_float=True),
        ):
            return torch.as_tensor(compiled(*arguments))

    return update


def _block(
    block: Any,
    x: Tensor,
    text: Tensor | None,
    rows: Tensor,
    rotary: Tensor,
    targets: int,
    bias: Tensor | None,
    last: bool,
    compiled: bool,
    reused: Reused | None,
) -> Tensor:
    if text is None:
        assert reused is not None
        keys = reused.text[block]
    else:
        keys = text_keys(block.attn2, text)
        if reused is not None:
            reused.text[block] = keys
    past, history = x.shape[1] - targets, reused.history if reused else None
    if compiled:  # a first or last block that differed from the others would need a graph of its own
        x = x if x.requires_grad or not torch.is_grad_enabled() else x.detach().requires_grad_()
        return _compiled_update()(block, x, keys, bias, rows, rotary, past, False, None)
    return _update(block, x, keys, bias, rows, rotary, past, last, history)


def _is_watched(block: nn.Module) -> bool:
    """Whether a layer inside has a hook, which compiled code would skip."""
    return any(layer._forward_hooks for child in block.children() for layer in child.modules())


def _patches(network: Any, target: Tensor, history: dict[str, Tensor]) -> dict[str, Tensor]:
    """`[B, width, T, h, w]` for each tier that is given, and for the target."""
    patches = {}
    for tier in _TIERS:
        if (latents := history.get(f"latents_history_{tier}")) is not None:
            layer = getattr(network, f"patch_{tier}")
            kernel = getattr(layer, "base_layer", layer).kernel_size
            patches[tier] = layer(latents if tier == "short" else pad_for_3d_conv(latents, kernel))
    return patches | {"target": network.patch_embedding(target)}


def _rotary(network: Any, patches: dict[str, Tensor], indices: Tensor | None, history: dict[str, Tensor]) -> Tensor:
    tables, target = [], patches["target"]
    for tier, span in _TIERS.items():
        if tier in patches:
            frames = history[f"indices_latents_history_{tier}"]
            table = network.rope(frames, *patches["short"].shape[-2:], target.device)
            tables.append(center_down_sample_3d(pad_for_3d_conv(table, (span,) * 3), span) if span > 1 else table)
    indices = torch.arange(target.shape[2], device=target.device)[None] if indices is None else indices
    tables.append(network.rope(indices, *target.shape[-2:], target.device))
    return torch.cat([table.flatten(2).transpose(1, 2) for table in tables], 1).float()


def _without_padding(text: Tensor, used: int) -> tuple[Tensor, Tensor | None]:
    """Keeps one of the zero rows. A logit raised by ln(n) weighs as much as n equal ones; masking them would not."""
    if (padding := text.shape[1] - used) < 2:
        return text, None
    coarse = round(16 * math.log(padding)) / 16  # which bf16 holds exactly; the other logits are lowered by the rest
    bias = F.pad(text.new_full((1, 1, 1, 1), coarse, dtype=torch.float32), (used, 0), value=coarse - math.log(padding))
    return text[:, : used + 1], bias


def _forward(
    network: Any,
    hidden_states: Tensor,
    timestep: Tensor,
    encoder_hidden_states: Tensor,
    indices_hidden_states: Tensor | None = None,
    return_dict: bool = True,
    text_rows: int | None = None,
    reused: Reused | None = None,
    plan: Plan | None = None,
    **history: Tensor,
) -> Any:
    """The stock arguments, and three more. The text is zero from row `text_rows` on.

    It may hold several texts for each sample, a whole batch after another. The result then has a row for each.
    """
    plan = plan or Plan(Budget(network.gradient_checkpointing), compiled=False, exact_padding=True)
    patches = _patches(network, hidden_states, history)
    x = torch.cat([each.flatten(2).transpose(1, 2) for each in patches.values()], 1).contiguous()
    grid, blocks, copies = patches["target"].shape[2:], network.blocks, len(encoder_hidden_states) // len(x)
    tables, layout = (
        reused.rotary if reused else {},
        (*(p.shape for p in patches.values()), indices_hidden_states is None),
    )
    if layout not in tables:
        tables[layout] = _rotary(network, patches, indices_hidden_states, history)
    rotary, targets = tables[layout], grid.numel()
    del patches

    text, bias = encoder_hidden_states, None
    if text_rows is not None and (plan.exact_padding or not network.training):
        text, bias = _without_padding(text, max(text_rows, 1))  # a single row would need a graph of its own
    known = reused is not None and len(reused.text) == len(blocks)
    time, rows, text = network.condition_embedder(F.pad(timestep, (0, 1)), text, not known)
    rows = rows.float().unflatten(1, (6, -1))
    rows = torch.stack([rows[-1:].expand_as(rows[:-1]) if network.zero_history_timestep else rows[:-1], rows[:-1]], 1)

    each = copies * block_bytes(blocks[0], x, targets, encoder_hidden_states.shape[1]) if torch.is_grad_enabled() else 0
    kept = plan.budget.take(len(blocks), each) if each else len(blocks)
    compiled = plan.compiled and (reused is None or reused.history is None)
    if compiled:
        x, rows = x.repeat(copies, 1, 1), rows.repeat(copies, 1, 1, 1)
        bias = rows.new_zeros(1, 1, 1, text.shape[1]) if bias is None else bias
    for index, block in enumerate(blocks):
        if len(rows) < len(x):
            rows = rows.repeat(copies, 1, 1, 1)
        # The last blocks are those that keep their activations: they have freed them before another is recomputed.
        run = block if index >= len(blocks) - kept else partial(network._gradient_checkpointing_func, block)
        how = index == len(blocks) - 1, compiled and not _is_watched(block), reused
        x = run(x, None if known else text, rows, rotary, targets, bias, *how)

    x = network.proj_out(network.norm_out(x, time[:-1, None].repeat(copies, 1, 1), targets))
    x = x.view(len(x), *grid, *network.config.patch_size, -1).permute(0, 7, 1, 4, 2, 5, 3, 6)
    velocity = x.flatten(6, 7).flatten(4, 5).flatten(2, 3)
    if velocity.requires_grad:
        velocity.register_hook(plan.budget.free)
    return Transformer2DModelOutput(sample=velocity) if return_dict else (velocity,)


def make_lean(network: nn.Module) -> bool:
    """Give a Helios transformer the lean pass, and say whether it is one. No module or weight changes."""
    if not isinstance(network, HeliosTransformer3DModel):
        return False
    network.forward = MethodType(_forward, network)
    for block in network.blocks:
        block.forward = MethodType(_block, block)
        if not isinstance(block.attn1.processor, SelfAttention):
            block.attn1.set_processor(SelfAttention())
        block.attn2.set_processor(TextAttention())
        for norm in (block.attn1.norm_q, block.attn1.norm_k, block.attn2.norm_q, block.attn2.norm_k):
            norm.forward = MethodType(rms_normed, norm)
    return True


def is_lean(network: nn.Module) -> bool:
    """Also where its `forward` has since been wrapped."""
    return getattr(inspect.unwrap(network.forward), "__func__", None) is _forward
