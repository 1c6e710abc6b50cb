"""Frozen weights that stay in host memory, and visit the device one layer at a time."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_video.engine.mechanics import blocks_of


def _fetch(frozen: list[tuple[nn.Module, str, Tensor]], block: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    for module, name, value in frozen:
        setattr(module, name, value.to(inputs[0].device, non_blocking=True))


def _release(frozen: list[tuple[nn.Module, str, Tensor]], *_: Any) -> None:
    for module, name, value in frozen:
        setattr(module, name, value)


def offload_blocks(network: nn.Module) -> None:
    """They stop being parameters, so that moving the network leaves them where they are.

    A graph holds on to the device's copies, so in training this saves memory only together with recomputation.
    """
    for block in blocks_of(network).values():
        frozen = []
        for module in block.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if not parameter.requires_grad:
                    delattr(module, name)
                    frozen.append((module, name, parameter.detach()))
        _release(frozen)
        block.register_forward_pre_hook(partial(_fetch, frozen))
        block.register_forward_hook(partial(_release, frozen), always_call=True)
