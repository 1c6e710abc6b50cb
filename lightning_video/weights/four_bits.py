"""Frozen linear layers in GGUF's Q4_0: blocks of 32 weights, in 4 bits each, with one scale.

The gguf package rounds them, and diffusers widens them. Both work on plain tensors, which any device can hold.
"""

from types import MethodType
from typing import Any

import gguf
import torch
from diffusers.quantizers.gguf.utils import dequantize_functions
from torch import Tensor, nn
from torch.nn import functional as F

_KIND = gguf.GGMLQuantizationType.Q4_0
BLOCK, BLOCK_BYTES = gguf.GGML_QUANT_SIZES[_KIND]


def packed(weight: Tensor) -> Tensor:
    """Round a weight on the host to uint8 `[blocks, BLOCK_BYTES]`."""
    return torch.from_numpy(gguf.quantize(weight.float().reshape(-1, BLOCK).numpy(), _KIND))


def widened(blocks: Tensor, columns: int) -> Tensor:
    return torch.as_tensor(dequantize_functions[_KIND](blocks, BLOCK, BLOCK_BYTES, torch.bfloat16).view(-1, columns))


def weights_in(parameter: Tensor) -> int:
    """Count the weights that a parameter stands for, whether or not it is packed."""
    return parameter.numel() * BLOCK // BLOCK_BYTES if parameter.dtype == torch.uint8 else parameter.numel()


class _Linear(torch.autograd.Function):
    """Widens the weight anew for the backward pass, so that no graph holds a wide copy."""

    @staticmethod
    def forward(context: Any, x: Tensor, blocks: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(blocks)
        context.save_for_forward(blocks)
        context.columns = x.shape[-1]
        return F.linear(x, widened(blocks, context.columns), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ widened(context.saved_tensors[0], context.columns), None, None

    @staticmethod
    def jvp(context: Any, tangent: Tensor, *_: Any) -> Tensor:
        return F.linear(tangent, widened(context.saved_tensors[0], context.columns))


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return torch.as_tensor(_Linear.apply(x.bfloat16(), layer.weight, layer.bias))


def make_packed(layer: nn.Linear) -> bool:
    """Have a bfloat16 layer on the meta device take a `packed` weight. Returns False if it fills no whole blocks."""
    blocks, rest = divmod(layer.weight.numel(), BLOCK)
    if rest or layer.weight.dtype != torch.bfloat16:
        return False
    layer.weight = nn.Parameter(torch.empty(blocks, BLOCK_BYTES, dtype=torch.uint8, device="meta"), False)
    layer.forward = MethodType(_forward, layer)  # type: ignore[method-assign]
    return True
