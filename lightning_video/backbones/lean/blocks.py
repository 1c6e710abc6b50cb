"""The blocks of the lean pass: the same modules and results as stock, for less work and memory.

Modulation is two rows for each sample instead of one for each token. The text's padding is one row, which attention
counts as many. The last block updates the target alone. Several texts for one input share the first self-attention.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as fx_config
from torch.nn import functional as F

from lightning_video.backbones.lean.activations import block_bytes, spares_history
from lightning_video.backbones.lean.attention import KeyCache, Keys, SelfAttention, TextAttention, text_keys
from lightning_video.backbones.lean.fused import gated, modulated, rms_normed
from lightning_video.backbones.recompute import Budget, Plan
from lightning_video.backbones.sequence import Split

_MOST_GRAPHS = 64  # torch's own limit is 8


class Reused:
    """A cache shared by no-grad calls, valid while the conditions and the weights stay the same."""

    def __init__(self) -> None:
        self.text: KeyCache = {}
        self.history: KeyCache | None = None  # only restricted attention allows it
        self.rotary: dict[tuple[Any, ...], Tensor] = {}


class Context(NamedTuple):
    """The text that the blocks attend to."""

    rows: Tensor
    bias: Tensor | None  # added to the logits
    length: int  # the number of rows before the padding was cut
    picture: Tensor | None = None  # the embedded rows of an image encoder


def _update(
    block: Any,
    x: Tensor,
    keys: Keys,
    bias: Tensor | None,
    modulation: Tensor,
    rotary: Tensor,
    past: int,
    target_only: bool,
    history: KeyCache | None,
    split: Split,
) -> Tensor:
    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (block.scale_shift_table + modulation).unbind(2)
    normed = modulated(x, 1 + scale, shift, past, block.norm1.eps)
    how = {"target_only": target_only, "cache": history, "split": split}
    attended = block.attn1(normed, None, None, rotary, original_context_length=x.shape[1] - past, **how)
    if target_only:
        x, past = x[:, past:], 0
    x = gated(x, attended, gate, past)
    if (copies := len(keys[0]) // len(x)) > 1:
        x, ffn_shift, ffn_scale, ffn_gate = (each.repeat(copies, 1, 1) for each in (x, ffn_shift, ffn_scale, ffn_gate))

    unread, reading = x.split([past, x.shape[1] - past], 1) if past and spares_history(block) else (None, x)
    reading = reading.contiguous()
    reading = reading + block.attn2(block.norm2(reading), keys, bias)
    x = reading if unread is None else torch.cat([unread, reading], 1)
    return gated(x, block.ffn(modulated(x, 1 + ffn_scale, ffn_shift, past, block.norm3.eps)), ffn_gate, past)


@cache
def _compiled_update() -> Callable[..., Tensor]:
    """Compile one function for the blocks of all networks, with dynamic batch, token and text sizes."""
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
    text: Tensor,
    modulation: Tensor,
    rotary: Tensor,
    split: Split,
    bias: Tensor | None,
    last: bool,
    compiled: bool,
    reused: Reused | None,
    picture: Tensor | None,
) -> Tensor:
    known = reused.text if reused else {}
    keys = known[block] = known.get(block) or text_keys(block.attn2, text, picture)
    past, history = split.own_past, reused.history if reused else None
    if compiled:  # a first or last block that differed from the others would need a graph of its own
        x = x if x.requires_grad or not torch.is_grad_enabled() else x.detach().requires_grad_()
        return _compiled_update()(block, x, keys, bias, modulation, rotary, past, False, None, split)
    return _update(block, x, keys, bias, modulation, rotary, past, last, history, split)


def _is_watched(block: nn.Module) -> bool:
    """Whether a layer inside has a hook, which compiled code would skip."""
    return any(layer._forward_hooks for child in block.children() for layer in child.modules())


def default_plan(network: Any) -> Plan:
    return Plan(Budget(network.gradient_checkpointing), compiled=False, exact_padding=True)


def trimmed(network: nn.Module, text: Tensor, text_rows: int | None, plan: Plan) -> Context:
    """Cut the text's zero padding, which begins at `text_rows`, to one row with an attention bias.

    A logit raised by ln(n) weighs as much as n equal ones; masking them would not.
    """
    length = text.shape[1]
    used = length if text_rows is None else max(text_rows, 1)  # a single row would need a graph of its own
    if (padding := length - used) < 2 or (network.training and not plan.exact_padding):
        return Context(text, None, length)
    coarse = round(16 * math.log(padding)) / 16  # which bf16 holds exactly; the other logits are lowered by the rest
    bias = F.pad(text.new_full((1, 1, 1, 1), coarse, dtype=torch.float32), (used, 0), value=coarse - math.log(padding))
    return Context(text[:, : used + 1], bias, length)


def run_blocks(
    network: Any,
    x: Tensor,
    text: Context,
    modulation: Tensor,
    rotary: Tensor,
    split: Split,
    plan: Plan,
    reused: Reused | None,
    targets_only: bool = True,
) -> Tensor:
    """Run all blocks on `split.own` of the tokens `[B, N, width]`, whose last `split.targets` are being denoised.

    `modulation` is `[B, 2, 6, width]`: that of the other tokens, then the targets'. `text` may hold several texts for
    each sample, a whole batch after another. The result then has a row for each. With `targets_only` it may lack
    the other tokens.
    """
    rotary = split.own(rotary)
    blocks, bias, copies = network.blocks, text.bias, len(text.rows) // len(x)
    length = text.length + (0 if text.picture is None else text.picture.shape[1])
    size = copies * block_bytes(blocks[0], x, split.own_targets, length) if torch.is_grad_enabled() else 0
    kept = plan.budget.take(len(blocks), size) if size else len(blocks)
    compiled = plan.compiled and (reused is None or reused.history is None)
    if compiled:
        x, modulation = x.repeat(copies, 1, 1), modulation.repeat(copies, 1, 1, 1)
        bias = modulation.new_zeros(1, 1, 1, text.rows.shape[1]) if bias is None else bias
    for index, block in enumerate(blocks):
        if len(modulation) < len(x):
            modulation = modulation.repeat(copies, 1, 1, 1)
        # The last blocks are those that keep their activations: they have freed them before another is recomputed.
        run = block if index >= len(blocks) - kept else partial(network._gradient_checkpointing_func, block)
        how = targets_only and index == len(blocks) - 1, compiled and not _is_watched(block), reused, text.picture
        x = run(x, text.rows, modulation, rotary, split, bias, *how)
    return x


def as_latents(network: Any, tokens: Tensor, grid: Sequence[int], split: Split, plan: Plan) -> Tensor:
    """Unpatchify the output layer's tokens. A backward pass through the result frees the plan's budget."""
    x = split.joined(tokens).view(len(tokens), *grid, *network.config.patch_size, -1).permute(0, 7, 1, 4, 2, 5, 3, 6)
    velocity = x.flatten(6, 7).flatten(4, 5).flatten(2, 3)
    if velocity.requires_grad:
        velocity.register_hook(plan.budget.free)
    return velocity


def all_tokens(inputs: Sequence[Any], output: Any) -> Tensor:
    """Return the tokens that a forward hook saw leave any backbone's block, joined with those of the other ranks."""
    split = next((each for each in inputs if isinstance(each, Split)), Split())
    return split.joined(output[0] if isinstance(output, tuple) else output)


def make_lean(network: Any, forward: Callable[..., Any]) -> None:
    """Give a transformer this `forward`, and its blocks the lean pass. No module or weight changes."""
    network.forward = MethodType(forward, network)
    for block in network.blocks:
        block.forward = MethodType(_block, block)
        if not isinstance(block.attn1.processor, SelfAttention):
            block.attn1.set_processor(SelfAttention())
        block.attn2.set_processor(TextAttention())
        for norm in (block.attn1.norm_q, block.attn1.norm_k, block.attn2.norm_q, block.attn2.norm_k):
            norm.forward = MethodType(rms_normed, norm)


def is_lean(network: Any) -> bool:
    layers = (layer for name, layer in network.named_modules() if name.endswith(".attn2"))
    return isinstance(getattr(next(layers, None), "processor", None), TextAttention)
