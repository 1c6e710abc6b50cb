"""Measuring the norm of one loss's gradient at one layer's weight, under any strategy."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_video.engine.networks import Networks

_SCALE = 1024.0  # keeps an fp16 gradient from rounding to zero


def _weight_gradient(layer: Any, x: Tensor, gradient: Tensor) -> Tensor:
    """Recompute the weight's gradient from the layer's input, since the weight itself may be frozen or sharded."""
    if isinstance(layer, nn.Linear):
        shape, apply = (layer.out_features, layer.in_features), F.linear
    else:
        shape = (layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size)
        apply = partial(layer._conv_forward, bias=None)
    weight = torch.zeros(shape, device=x.device, requires_grad=True)
    return torch.autograd.grad(apply(x.float(), weight), weight, gradient.float())[0]


class Probes:
    """Records the inputs and outputs of a role's linear or convolution `layers`, by label, during a forward pass."""

    def __init__(self, networks: Networks, role: str, layers: Mapping[str, str]) -> None:
        self.hooks, self.network = networks.hooks, networks.network(role)
        self.layers = {label: self.network.get_submodule(name) for label, name in layers.items()}
        self.seen: dict[str, tuple[Tensor, Tensor]] = {}

    def _record(self, label: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        self.seen[label] = inputs[0].detach(), output

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for label, layer in self.layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(self._record, label)))
            yield

    def norm(self, loss: Tensor, label: str) -> Tensor:
        """The norm of the gradient averaged over ranks, which equals that of one device. The graph is retained."""
        (x, output), layer = self.seen[label], self.layers[label]
        with torch.autocast(x.device.type, enabled=False), self.hooks.probing(self.network):
            (gradient,) = torch.autograd.grad(loss * _SCALE, output, retain_graph=True)
            gradient = _weight_gradient(getattr(layer, "base_layer", layer), x, gradient)
        if self.hooks.ranks > 1:
            torch.distributed.all_reduce(gradient := gradient.contiguous())
        return torch.as_tensor(gradient.norm() / (_SCALE * self.hooks.ranks))
