"""The pointwise steps of a block, in few passes over memory and with little kept for the backward pass.

Tokens are `[B, N, width]`, of which the first `past` are history. `rows` of modulation are `[B, 2, width]`: one for the
history and one for the target. A compiler gets each step as its plain formula, which it fuses itself. So does a
forward-mode derivative.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from lightning_video.backbones.tangents import carries_tangents


def _is_plain() -> bool:
    return torch.compiler.is_compiling() or carries_tangents()


def _parts(past: int, *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
    """Yield the modulation row and each tensor's tokens, first for any history and then for the target."""
    if past:
        yield slice(0, 1), *(x[:, :past] for x in tensors)
    yield slice(1, 2), *(x[:, past:] for x in tensors)


def _spread(rows: Tensor, x: Tensor, past: int) -> Tensor:
    return torch.where(torch.arange(x.shape[1], device=x.device)[:, None] < past, rows[:, :1], rows[:, 1:])


def _times(x: Tensor, rows: Tensor, past: int, out: Tensor) -> Tensor:
    for row, part, result in _parts(past, x, out):
        torch.mul(part, rows[:, row], out=result)
    return out


def _row_sums(x: Tensor, past: int) -> Tensor:
    return torch.stack([part.sum(1, dtype=torch.float32) for part in (x[:, :past], x[:, past:])], 1)


class _Modulated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, past: int, eps: float) -> Tensor:
        y, mean, rstd = torch.native_layer_norm(x.float(), x.shape[-1:], None, None, eps)
        for row, part in _parts(past, y):
            torch.addcmul(shift[:, row], part, scale[:, row], out=part)
        ctx.save_for_backward(x, scale, mean, rstd)
        ctx.past = past
        return y.to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, scale, mean, rstd), past = ctx.saved_tensors, ctx.past
        of_x = of_scale = of_shift = None
        work = torch.empty_like(x, dtype=torch.float32)
        if any(ctx.needs_input_grad[1:3]):
            of_scale = _row_sums(torch.sub(x, mean, out=work).mul_(rstd).mul_(gradient), past)
            of_shift = _row_sums(gradient, past)
        if ctx.needs_input_grad[0]:
            of_x = torch.ops.aten.native_layer_norm_backward(
                _times(gradient, scale, past, work),
                x.float(),
                x.shape[-1:],
                mean,
                rstd,
                None,
                None,
                [True, False, False],
            )[0]
        return of_x, of_scale, of_shift, None, None


def modulated(x: Tensor, scale: Tensor, shift: Tensor, past: int, eps: float) -> Tensor:
    """layer_norm(x) * scale + shift, computed in fp32."""
    if _is_plain():
        normed = F.layer_norm(x.float(), x.shape[-1:], eps=eps)
        return (normed * _spread(scale, x, past) + _spread(shift, x, past)).to(x.dtype)
    return torch.as_tensor(_Modulated.apply(x, scale, shift, past, eps))


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, update: Tensor, gate: Tensor, past: int) -> Tensor:
        y = x.new_empty(x.shape)
        for row, old, new, result in _parts(past, x, update, y):
            torch.addcmul(old, new, gate[:, row], out=result)
        ctx.save_for_backward(update if ctx.needs_input_grad[2] else None, gate)
        ctx.past = past
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (update, gate), past = ctx.saved_tensors, ctx.past
        of_gate = None if update is None else _row_sums(gradient.float() * update, past)
        return gradient, _times(gradient, gate, past, gradient.new_empty(gradient.shape)), of_gate, None


def gated(x: Tensor, update: Tensor, gate: Tensor, past: int) -> Tensor:
    """x + update * gate, computed in fp32."""
    if _is_plain():
        return (x + update * _spread(gate, x, past)).to(x.dtype)
    return torch.as_tensor(_Gated.apply(x, update, gate, past))


class _RmsNormed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y = x.to(torch.float32, copy=True)
        rstd = torch.linalg.vector_norm(y, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, rstd)
        return y.mul_(rstd).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rstd = ctx.saved_tensors
        x, scaled = x.float(), gradient * rstd
        of_weight = (scaled * x).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = (scaled.mul_(weight) * x).mean(-1, keepdim=True).mul_(rstd.square())
        return scaled.addcmul_(x, along, value=-1), of_weight, None


def rms_normed(layer: nn.RMSNorm, x: Tensor) -> Tensor:
    """Apply an RMSNorm, with a leaner version on the CPU, for which torch has no fused kernel.

    The result may be in fp32, as under a GPU's autocast. The caller rounds it once, after any rotary embedding.
    """
    if _is_plain() or x.device.type != "cpu":
        return nn.RMSNorm.forward(layer, x)
    return torch.as_tensor(_RmsNormed.apply(x, layer.weight, layer.eps))


def rotated(x: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    """Apply RoPE to adjacent pairs of `[B, N, heads, d]`, from diffusers' `[B or 1, N, 2d]` cosines and sines."""
    pairs, width = x.float().unflatten(-1, (-1, 2)), x.shape[-1]
    cos, sin = table[:, :, None, :width:2], table[:, :, None, width::2]
    if torch.compiler.is_compiling():
        first, second = pairs.unbind(-1)
        pairs = torch.stack([first * cos - second * sin, first * sin + second * cos], -1)
    else:
        pairs = torch.view_as_real(torch.view_as_complex(pairs) * torch.complex(cos, sin))
    return pairs.flatten(-2).to(dtype)
