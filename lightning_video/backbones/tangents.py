"""Directional derivatives of a transformer by forward-mode differentiation, in memory that is linear in the tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from diffusers.models.attention import AttentionModuleMixin
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

QUERIES = 256  # attention's scores exist for this many queries at a time


def carries_tangents() -> bool:
    """Whether a `derivative` is being taken, for which a custom autograd function would need a rule of its own."""
    return forward_ad._current_level >= 0


def _dual_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's attention for dual tensors `[B, heads, N, d]`, which its fused kernels refuse.

    With P = softmax(Q K^T), O = P V and H = P * (Q' K^T + Q K'^T), the tangent is P V' + H V - rowsum(H) * O.
    """
    assert not (dropout_p or is_causal or enable_gqa), "no backbone attends in this way"
    exact = torch.promote_types(query.dtype, torch.float32)
    duals = [forward_ad.unpack_dual(x) for x in (query, key, value)]
    q, k, v = (dual.primal.to(exact) for dual in duals)
    dq, dk, dv = (None if dual.tangent is None else dual.tangent.to(exact) for dual in duals)
    scale = scale or query.shape[-1] ** -0.5
    if attn_mask is not None:
        bias = attn_mask.to(exact).log() if attn_mask.dtype == torch.bool else attn_mask
        attn_mask = bias.expand(*q.shape[:-1], k.shape[-2])
    result, tangent = (value.new_empty(*q.shape[:-1], v.shape[-1]) for _ in range(2))
    with torch.autocast(query.device.type, enabled=False):
        for start in range(0, q.shape[-2], QUERIES):
            rows = (..., slice(start, start + QUERIES), slice(None))
            scores = (scale * q[rows]) @ k.mT
            weights = (scores if attn_mask is None else scores.add_(attn_mask[rows])).softmax(-1)
            result[rows] = attended = weights @ v
            change = scores.zero_() if dq is None else torch.matmul(scale * dq[rows], k.mT, out=scores)
            if dk is not None:
                change += (scale * q[rows]) @ dk.mT
            change *= weights
            moved = change @ v - change.sum(-1, keepdim=True) * attended
            tangent[rows] = moved if dv is None else moved + weights @ dv
    return torch.as_tensor(forward_ad.make_dual(result, tangent))


class _AttentionInBlocks(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_dual_attention if func is F.scaled_dot_product_attention else func)(*args, **kwargs or {})


@contextmanager
def _set(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def without_dropout(network: nn.Module) -> Iterator[None]:
    with ExitStack() as held:
        for layer in network.modules():
            if isinstance(layer, nn.Dropout) and layer.p:
                held.enter_context(_set(layer, "training", False))
        yield


@contextmanager
def in_fp32(device: torch.device) -> Iterator[None]:
    """Turn off autocast and TF32, whose rounding is larger than a small finite difference."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.autocast(device.type, enabled=False), _set(torch.backends.cudnn, "allow_tf32", False):
            yield
    finally:
        torch.set_float32_matmul_precision(before)


@torch.no_grad()
def derivative(
    network: nn.Module, function: Callable[..., Tensor], at: Sequence[Tensor], along: Sequence[Tensor | None]
) -> Tensor:
    """Differentiate a `function` that calls `network`, at some arguments along a direction for each. None holds one.

    `torch.func.jvp` would crash on float8 weights, so this uses dual tensors.
    """
    with ExitStack() as held:
        for layer in network.modules():
            if isinstance(layer, AttentionModuleMixin) and layer.processor._attention_backend is not None:
                held.enter_context(_set(layer.processor, "_attention_backend", None))  # only torch's is replaced
        held.enter_context(_set(F, "linear", torch._C._nn.linear))  # ZeRO-3 puts its own there, which has no tangent
        held.enter_context(torch.compiler.set_stance("force_eager"))
        with without_dropout(network), forward_ad.dual_level(), _AttentionInBlocks():
            duals = [x if dx is None else forward_ad.make_dual(x, dx) for x, dx in zip(at, along, strict=True)]
            return torch.as_tensor(forward_ad.unpack_dual(function(*duals)).tangent)
