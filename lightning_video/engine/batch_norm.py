"""BatchNorm as the engine runs it: over the batch of all ranks, with one change of its statistics for each update."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_video.engine.strategy_hooks import StrategyHooks


class _SumOverRanks(torch.autograd.Function):
    """A differentiable all-reduce, needed because torch's SyncBatchNorm takes no CPU tensors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        torch.distributed.all_reduce(total := x.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, gradient)


def _moments_over_ranks(x: Tensor, ranks: int) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and variance over all ranks, which must hold equally many values."""
    variance, mean = (moment.double() for moment in torch.var_mean(x, (0, *range(2, x.ndim)), correction=0))
    mean, square = _SumOverRanks.apply(torch.stack([mean, variance + mean**2])) / ranks
    return mean.float(), (square - mean**2).float()


class BatchStatistics:
    """Takes over a network's BatchNorm layers.

    They use the batch only in a training pass of a network that `learns`; elsewhere, their running statistics.
    Those change in `commit` alone, so neither a recomputed block nor a skipped update touches them.
    """

    def __init__(self, network: nn.Module, learns: bool, hooks: StrategyHooks) -> None:
        self.learns, self.hooks = learns, hooks
        self.layers: dict[str, Any] = {n: m for n, m in network.named_modules() if isinstance(m, _BatchNorm)}
        self.seen: dict[str, list[Tensor]] = {}  # by layer: [mean, unbiased variance] of each pass since `commit`
        for name, layer in self.layers.items():
            layer.forward = partial(self._normalised, name)

    def buffers(self) -> dict[str, Tensor]:
        return {key: value for name, layer in self.layers.items() for key, value in layer.named_buffers(name)}

    def _normalised(self, name: str, x: Tensor) -> Tensor:
        layer, ranks = self.layers[name], self.hooks.ranks
        weight, bias = layer.weight.float(), layer.bias.float()
        if not (self.learns and layer.training and torch.is_grad_enabled()):
            return F.batch_norm(x, layer.running_mean, layer.running_var, weight, bias, eps=layer.eps)
        if ranks == 1:
            moments = weight.new_zeros(2, len(weight))
            y = F.batch_norm(x, moments[0], moments[1], weight, bias, training=True, momentum=1.0, eps=layer.eps)
        else:
            (mean, variance), count = _moments_over_ranks(x.float(), ranks), ranks * x[:, 0].numel()
            moments = torch.stack([mean, variance * count / (count - 1)]).detach()
            shape, scale = (-1, *[1] * (x.ndim - 2)), weight * (variance + layer.eps).rsqrt()
            y = torch.addcmul(bias.view(shape), x - mean.view(shape), scale.view(shape)).to(x.dtype)
        self.seen.setdefault(name, []).append(moments)
        return y

    @torch.no_grad()
    def commit(self, keep: bool) -> None:
        """Move the running statistics towards the mean of this update's batches, unless it was skipped."""
        seen, self.seen = self.seen, {}
        for name, passes in seen.items() if keep else ():
            layer, (mean, variance) = self.layers[name], torch.stack(passes).mean(0)
            layer.running_mean.lerp_(mean, layer.momentum)
            layer.running_var.lerp_(variance, layer.momentum)
            layer.num_batches_tracked += 1
