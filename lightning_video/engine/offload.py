"""Frozen weights that take little of the device: kept in 8 bits, or in host memory, until their layer runs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from diffusers.hooks.layerwise_casting import apply_layerwise_casting_hook
from torch import Tensor, nn

from lightning_video.core.errors import UserError
from lightning_video.engine.role import Role
from lightning_video.engine.strategy_hooks import blocks_of

FLOAT8 = torch.float8_e4m3fn

Frozen = list[tuple[nn.Module, str, Tensor]]


def check_blocks(name: str, role: Role, network: nn.Module) -> None:
    for setting, wanted in (("offload", role.offload), ("frozen_dtype=float8", role.frozen_dtype == "float8")):
        if wanted and not blocks_of(network):
            kind = type(network).__name__
            raise UserError(f"regime.{name}.{setting} acts on a transformer's blocks, and {kind} has none; remove it")


def _frozen_linears(network: nn.Module) -> Iterator[nn.Module]:
    for block in blocks_of(network).values():
        for layer in block.modules():
            if isinstance(layer, nn.Linear) and not any(p.requires_grad for p in layer.parameters()):
                yield layer


def cast_to_float8(network: nn.Module) -> None:
    """Have diffusers keep the blocks' frozen linear layers in float8, and widen each for its own call.

    The network is still on the meta device, so that each tensor is rounded as it is read.
    """
    for layer in _frozen_linears(network):
        apply_layerwise_casting_hook(layer, FLOAT8, torch.bfloat16, non_blocking=False)


def offloaded_names(network: nn.Module) -> set[str]:
    """Name the parameters that `offload_frozen` keeps in host memory."""
    parameters = (each for prefix, block in blocks_of(network).items() for each in block.named_parameters(prefix))
    return {name for name, parameter in parameters if not parameter.requires_grad}


def _remove_frozen(block: nn.Module, dtype: torch.dtype | None = None) -> Frozen:
    """Remove a block's frozen parameters, or only those of `dtype`, and return them."""
    frozen = []
    for module in block.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad and dtype in (None, parameter.dtype):
                delattr(module, name)
                frozen.append((module, name, parameter.detach()))
    return frozen


def _fetch(frozen: Frozen, block: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Any]) -> None:
    """Copy offloaded weights to the device as buffers, before a block runs. A CPU copies too, to match a GPU."""
    device = next(each for each in (*inputs, *named.values()) if isinstance(each, Tensor)).device
    for module, name, value in frozen:
        delattr(module, name)
        module.register_buffer(name, value.to(device, non_blocking=True, copy=True))


def _release(frozen: Frozen, *_: Any) -> None:
    for module, name, value in frozen:
        module._buffers.pop(name, None)
        setattr(module, name, value)


def offload_frozen(network: nn.Module, offload: bool) -> None:
    """Turn loaded offloaded and float8 weights from parameters into plain tensors and buffers.

    Moving the network then leaves offloaded ones where they are, and DDP sends no float8, which few backends can.
    A graph holds on to the device's copies, so in training either saves memory only together with recomputation.
    diffusers' group offloading would also move the adapters, away from their gradients and optimizer.
    """
    for block in blocks_of(network).values():
        if offload:
            _release(frozen := _remove_frozen(block))
            block.register_forward_pre_hook(partial(_fetch, frozen), with_kwargs=True)
            block.register_forward_hook(partial(_release, frozen), always_call=True)
        for module, name, value in _remove_frozen(block, FLOAT8):
            module.register_buffer(name, value)
