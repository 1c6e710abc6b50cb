"""Frozen weights that take little of the device: kept in 8 or 4 bits, or in host memory, until their layer runs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from diffusers.hooks.layerwise_casting import apply_layerwise_casting_hook
from torch import Tensor, nn

from lightning_video.core.devices import HOST
from lightning_video.core.errors import UserError
from lightning_video.engine.role import Role
from lightning_video.engine.strategy_hooks import Read, blocks_of
from lightning_video.weights.four_bits import make_packed, packed

FLOAT8 = torch.float8_e4m3fn

Frozen = list[tuple[nn.Module, str, Tensor]]


def check_blocks(name: str, role: Role, network: nn.Module) -> None:
    for setting, wanted in (("offload", role.offload), (f"frozen_dtype={role.frozen_dtype}", role.is_quantised)):
        if wanted and not blocks_of(network):
            kind = type(network).__name__
            raise UserError(f"regime.{name}.{setting} acts on a transformer's blocks, and {kind} has none; remove it")


def _frozen_linears(network: nn.Module) -> Iterator[tuple[str, nn.Linear]]:
    for prefix, block in blocks_of(network).items():
        for name, layer in block.named_modules(prefix=prefix):
            if isinstance(layer, nn.Linear) and not any(p.requires_grad for p in layer.parameters()):
                yield name, layer


def quantise(network: nn.Module, dtype: str, read: Read) -> Read:
    """Keep the blocks' frozen linear layers in float8 or int4, and widen each for its own call.

    The network is still on the meta device. Returns `read` for it, so that each tensor is rounded as it is read.
    """
    shapes = {}
    for name, layer in _frozen_linears(network):
        if dtype == "float8":
            apply_layerwise_casting_hook(layer, FLOAT8, torch.bfloat16, non_blocking=False)
        elif make_packed(layer):
            shapes[f"{name}.weight"] = torch.Size((layer.out_features, layer.in_features))
    return lambda name, shape: packed(read(name, shapes[name])) if name in shapes else read(name, shape)


def on_host(x: Tensor) -> Tensor:
    return x.to(HOST, copy=True)


def with_input_on_host(checkpointed: Callable[..., Any], block: nn.Module, x: Tensor, *others: Any) -> Any:
    """Run a checkpointed block, and keep its tokens in host memory until it is recomputed."""
    tokens = id(x)  # the hooks live as long as the graph, so they must not hold `x` itself

    def pack(saved: Tensor) -> tuple[Tensor, torch.device | None]:
        return (on_host(saved.detach()), saved.device) if id(saved) == tokens else (saved.detach(), None)

    def unpack(kept: tuple[Tensor, torch.device | None]) -> Tensor:
        return kept[0] if kept[1] is None else kept[0].to(kept[1], non_blocking=True, copy=True)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return checkpointed(block, x, *others)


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
