"""A network that holds the weights of one layer at a time, to check a model that is larger than memory."""

from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_video.backbones.architecture import Architecture, build_on_meta, check_names
from lightning_video.backbones.stored import Readers

_NAN = torch.full((), torch.nan, device="cpu")  # a weight that is used outside its layer's call fails the check


def _absent(like: torch.Tensor) -> torch.Tensor:
    """Return a NaN placeholder that takes no memory. On the meta device, peft would move its adapter there too."""
    return _NAN.expand(like.shape)


def _read(own: dict[str, nn.Parameter], tensors: Readers, *_: Any) -> None:
    for name, parameter in own.items():
        parameter.data = tensors[name]().to("cpu", torch.float32)


def _release(own: dict[str, nn.Parameter], *_: Any) -> None:
    for parameter in own.values():
        parameter.data = _absent(parameter)


def streamed(architecture: Architecture, tensors: Readers) -> nn.Module:
    """Build a frozen CPU network whose layers load their fp32 weights only for the length of their own call."""
    network = build_on_meta(architecture).requires_grad_(False)
    check_names(network, tensors)
    network.load_state_dict({name: _absent(like) for name, like in network.state_dict().items()}, assign=True)
    for prefix, layer in network.named_modules():
        if own := dict(layer.named_parameters(prefix, recurse=False)):
            layer.register_forward_pre_hook(partial(_read, own, tensors))
            layer.register_forward_hook(partial(_release, own))
    return network.eval()
