"""The layers of Moebius's LλMI U-Net (arXiv 2606.19195), under the names that its weight files use.

Maps are `[B, C, H, W]`.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

FEED_FORWARD_RATIO = 2.5


def under_conv(conv: nn.Module) -> nn.Sequential:
    """Wrap a layer so that its weights are named `conv.*`, as in Moebius's files."""
    holder = nn.Sequential()
    holder.add_module("conv", conv)
    return holder


class _LocalFilters(nn.Conv3d):
    """Filters each channel of `[B, V, H, W]` with each of K kernels, giving `[B, K, V, H * W]`."""

    def __init__(self, count: int, side: int) -> None:
        super().__init__(1, count, (1, side, side), padding=(0, side // 2, side // 2))

    def forward(self, values: Tensor) -> Tensor:
        maps = F.conv2d(values.flatten(0, 1)[:, None], self.weight[:, :, 0], self.bias, padding="same")
        return maps.flatten(2).unflatten(0, values.shape[:2]).transpose(1, 2)


class _Lambda(nn.Module):
    """A lambda layer (Bello, 2021): keys and values are summed into one linear map, which all heads' queries share."""

    def __init__(self, width: int, heads: int, key_width: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_q = nn.Conv2d(width, heads * key_width, 1, bias=False)
        self.norm_q = nn.BatchNorm2d(heads * key_width)

    def _apply_lambda(self, x: Tensor, keys: Tensor, values: Tensor, positional: Tensor) -> Tensor:
        """Keys are `[B, K, sources]`, values `[B, V, sources]`, and the positional maps `[B, K, V, H * W]`."""
        queries = self.norm_q(self.to_q(x)).flatten(2).unflatten(1, (self.heads, -1))
        content = keys.softmax(-1) @ values.mT
        y = torch.einsum("bhkn,bkvn->bnhv", queries, content[..., None] + positional)
        return y.reshape(len(x), *x.shape[2:], -1).movedim(-1, 1)


class SelfLambda(_Lambda):
    def __init__(self, width: int, heads: int, key_width: int, side: int) -> None:
        super().__init__(width, heads, key_width)
        self.to_k = nn.Conv2d(width, key_width, 1, bias=False)
        self.to_v = nn.Conv2d(width, width // heads, 1, bias=False)
        self.norm_v = nn.BatchNorm2d(width // heads)
        self.pos_conv = _LocalFilters(key_width, side)

    def forward(self, x: Tensor) -> Tensor:
        values = self.norm_v(self.to_v(x))
        return self._apply_lambda(x, self.to_k(x).flatten(2), values.flatten(2), self.pos_conv(values))


class CrossLambda(_Lambda):
    """A lambda layer over the context. Its position table is for a square `grid`, and is resized for any other."""

    def __init__(self, width: int, heads: int, key_width: int, context: int, grid: int, tokens: int) -> None:
        super().__init__(width, heads, key_width)
        self.rel_pos_emb = nn.Parameter(torch.randn(grid**2, tokens, key_width, 1))
        self.to_k = nn.Linear(context, key_width, bias=False)
        self.to_v = nn.Linear(context, width // heads, bias=False)
        self.norm_v = nn.BatchNorm1d(width // heads)

    def _table(self, height: int, width: int) -> Tensor:
        table, grid = self.rel_pos_emb[..., 0], math.isqrt(len(self.rel_pos_emb))
        if (height, width) == (grid, grid):
            return table
        planes = table.movedim(0, -1).unflatten(-1, (grid, grid))
        return F.interpolate(planes, (height, width), mode="bilinear").flatten(2).movedim(-1, 0)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        values = self.norm_v(self.to_v(context).mT.contiguous())
        positional = torch.einsum("nsk,bvs->bkvn", self._table(*x.shape[2:]), values)
        return self._apply_lambda(x, self.to_k(context).mT, values, positional)


class _MixFeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = int(FEED_FORWARD_RATIO * width)
        self.inverted_conv = under_conv(nn.Conv2d(width, 2 * hidden, 1))
        self.depth_conv = under_conv(nn.Conv2d(2 * hidden, 2 * hidden, 3, padding=1, groups=2 * hidden))
        self.point_conv = under_conv(nn.Conv2d(hidden, width, 1, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.depth_conv(F.silu(self.inverted_conv(x))).chunk(2, 1)
        return self.point_conv(value * F.silu(gate))


class _ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class _Mixer(nn.Module):
    def __init__(self, width: int, attn1: SelfLambda, attn2: CrossLambda) -> None:
        super().__init__()
        self.norm1, self.attn1 = _ChannelNorm(width), attn1
        self.norm2, self.attn2 = _ChannelNorm(width), attn2
        self.norm3, self.ff = _ChannelNorm(width), _MixFeedForward(width)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        x = x + self.attn1(self.norm1(x))
        x = x + self.attn2(self.norm2(x), context)
        return x + self.ff(self.norm3(x))


class LambdaBlock(nn.Module):
    def __init__(self, width: int, groups: int, attn1: SelfLambda, attn2: CrossLambda) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, width, eps=1e-6)
        self.proj_in = nn.Conv2d(width, width, 1)
        self.transformer_blocks = nn.ModuleList([_Mixer(width, attn1, attn2)])
        self.proj_out = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return x + self.proj_out(self.transformer_blocks[0](self.proj_in(self.norm(x)), context))


class Separable(nn.Module):
    """A depthwise-separable convolution, with a residual connection if the width is unchanged."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.conv_dw = nn.Conv2d(before, before, 3, padding=1, groups=before, bias=False)
        self.bn1 = nn.BatchNorm2d(before)
        self.conv_pw, self.bn2 = nn.Conv2d(before, after, 1, bias=False), nn.BatchNorm2d(after)

    def init_as_identity(self) -> None:
        """Initialise with an identity depthwise kernel, and a bias that keeps the ReLU nearly linear."""
        nn.init.dirac_(self.conv_dw.weight, self.conv_dw.groups)
        nn.init.constant_(self.bn1.bias, 2.0)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv_pw(F.relu(self.bn1(self.conv_dw(x)))))
        return x + y if x.shape == y.shape else y


class SeparableResidual(nn.Module):
    def __init__(self, before: int, after: int, time_width: int, groups: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(groups, before), Separable(before, after)
        self.time_emb_proj = nn.Linear(time_width, after)
        self.norm2, self.conv2 = nn.GroupNorm(groups, after), Separable(after, after)
        self.conv_shortcut = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        y = self.conv1(F.silu(self.norm1(x))) + self.time_emb_proj(F.silu(time))[..., None, None]
        return self.conv2(F.silu(self.norm2(y))) + self.conv_shortcut(x)
