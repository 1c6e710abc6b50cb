"""How much memory the activations of a block take."""

from typing import Any

import torch
from torch import Tensor, nn


def spares_history(block: nn.Module) -> bool:
    """Whether only the target's tokens attend to the text."""
    return getattr(block, "guidance_cross_attn", False)


def block_bytes(block: Any, x: Tensor, targets: int, text_rows: int) -> int:
    """An upper estimate of what one block keeps for the backward pass, beyond its input `x`.

    It reads shapes alone, with the text at its padded length, so that all ranks choose alike.
    """
    (batch, tokens, width), attn = x.shape, block.attn1
    hidden, layer = block.ffn.net[2].in_features, attn.to_q
    reading = targets if spares_history(block) else tokens
    values = tokens * (12 * width + 2 * hidden) + reading * 5 * width + text_rows * 3 * width
    values += tokens * width * (hasattr(attn, "history_key_scale") + 3 * attn.processor.restricted)
    values += (8 * tokens + 2 * text_rows) * max(getattr(layer, "r", {}).values(), default=0)
    values += tokens * (2 * width // attn.heads + 24)  # rotary tables, and the statistics of norms and attention
    if any(isinstance(each, nn.Dropout) and each.p for each in block.modules()):  # each adapter's mask and input
        values += 2 * (tokens * (5 * width + hidden) + (reading + text_rows) * 2 * width)
    held = batch * values
    if x.dtype != torch.float32:  # under autocast
        held += batch * reading * 2 * width  # a norm's input in fp32
        if layer.weight.dtype != x.dtype:  # the graph holds the cast of each weight
            held += width * (8 * width + 2 * hidden)
    return int(held * x.element_size())
