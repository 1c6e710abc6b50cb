"""Spending a budget on what saves most time for its bytes.

Self-attention's output comes first, as its cost grows with the square of the tokens. The linear layers' results are
next. A whole block adds only the pointwise steps, for twice the bytes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_video.backbones.lean.activations import block_bytes
from lightning_video.backbones.lean.replay import Replay, Tape
from lightning_video.backbones.recompute import Plan
from lightning_video.backbones.sequence import Split

MOST_SLICES, SLICE_TOKENS = 4, 512  # of the feed-forward layers; a shorter slice would slow its matrix products
_SELF, _TEXT = 4, 2  # the linear layers that self-attention and attention to the text run on the tokens
_UP, _DOWN = 0, 1  # the feed-forward layers


class Keep(NamedTuple):
    """What one call of a block keeps."""

    whole: bool = False  # the block is not checkpointed
    attention: bool = False
    tape: Tape | None = None


def is_watched(block: nn.Module) -> bool:
    """Whether a layer inside has a hook, as under ZeRO-3. It must then be called as stock calls it."""
    return any(layer._forward_hooks for child in block.children() for layer in child.modules())


def _shares(total: int, each: int, blocks: int) -> list[int]:
    """Deal out `total` things, `each` to a block, from the last block back."""
    return [min(max(total - each * later, 0), each) for later in reversed(range(blocks))]


def choose(
    network: Any, x: Tensor, modulation: Tensor, copies: int, text_rows: int, split: Split, plan: Plan
) -> list[Keep]:
    """Decide for each block of a call with gradient. `x` is repeated `copies` times, once for each text.

    Ranks may see different free memory. So an automatic budget never changes which modules and collectives run.
    """
    blocks, budget, count = network.blocks, plan.budget, len(network.blocks)
    if budget.is_unlimited:
        return [Keep(whole=True)] * count
    (batch, tokens, width), hidden = x.shape, blocks[0].ffn.net[2].in_features
    whole = copies * block_bytes(blocks[0], x, split.own_targets, text_rows)
    column = copies * batch * tokens * x.element_size()
    watched = [is_watched(block) for block in blocks]

    slices, left = 1, count  # the blocks that are checkpointed
    if budget.is_automatic:
        is_plain = plan.resident and not (plan.compiled or any(watched) or budget.calls)
        slices = max(min(MOST_SLICES, tokens // SLICE_TOKENS), 1) if is_plain else 1
        left -= is_plain  # the backward pass would begin by recomputing the last block
        gradients = sum(each.nbytes for each in network.parameters() if each.requires_grad)
        # Stock holds the hidden layer three times unsliced, and under autocast as much again for peft's fp32 casts.
        casts = slices == MOST_SLICES and x.dtype != torch.float32 and hasattr(blocks[0].ffn.net[2], "lora_A")
        saved = column * hidden * 3 * (slices - 1) // slices + column * hidden * 3 * casts
        budget.choose_limit(x.device, saved, needed=count * column * width + 3 * whole + gradients)
    budget.calls += 1

    attention = column * width + column * 4 * blocks[0].attn1.heads // x.element_size()  # and a statistic for each head
    if plan.compiled:
        attention += copies * batch * text_rows * 3 * width * x.element_size()
        outputs = budget.take(count * (plan.resident and split.ranks.size == 1), attention)
        wholes = budget.take(count * (not budget.is_automatic), whole - attention * (outputs == count))
        return [Keep(later < wholes, later < outputs) for later in reversed(range(count))]

    gated = modulation.requires_grad or blocks[0].scale_shift_table.requires_grad  # a gate's gradient reads _DOWN
    taped = left * (blocks[0].attn1.processor._attention_backend != "flex")  # which refuses a dispatch mode
    attentions = _shares(budget.take(taped, attention), 1, left) + [0] * (count - left)
    downs = _shares(budget.take(count * slices * gated, column * width // slices), slices, count)
    layers = _shares(budget.take(taped * (_SELF + _TEXT), column * width), _SELF + _TEXT, left) + [0] * (count - left)
    ups = _shares(budget.take(count * slices, column * hidden // slices), slices, count)
    if not budget.is_automatic and all(ups):
        taken = bool(taped) * (attention + column * width * (_SELF + _TEXT)) + column * (width * gated + hidden)
        left -= budget.take(count, max(whole - taken, 1))

    def keep(index: int) -> Keep:
        if index >= left and slices == 1:
            return Keep(whole=True)
        unread = None if gated or watched[index] else _DOWN
        feed_forward = [
            Replay([_UP] * (part < ups[index]) + [_DOWN] * (part < downs[index]), unread=unread)
            for part in range(slices)
        ]
        own, text = Replay(range(layers[index]), bool(attentions[index])), Replay(range(layers[index] - _SELF))
        return Keep(index >= left, tape=Tape(own, text, feed_forward, network._gradient_checkpointing_func))

    return [keep(index) for index in range(count)]
