"""Frozen weights that take little of the device: kept in 8 or 4 bits, or in host memory, until their layer runs."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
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


def _has_streams(device: torch.device) -> bool:
    return device.type == "cuda"


def _filled(copies: list[Tensor], sources: list[Tensor], is_free: torch.cuda.Event) -> list[Tensor]:
    """Fill `copies` on a second stream, once the work that last used their memory has ended.

    Weights are pinned only on their way, since torch rounds each pinned tensor up to a power of two.
    """
    torch.cuda.set_device(copies[0].device)
    with torch.inference_mode(), torch.cuda.stream(stream := torch.cuda.Stream()):  # `copies` may be from that mode
        stream.wait_event(is_free)
        for copy, source in zip(copies, sources, strict=True):
            copy.copy_(source.pin_memory(), non_blocking=True)
    stream.synchronize()
    return copies


def _begin_copying(frozen: Frozen, device: torch.device) -> Callable[[], list[Tensor]]:
    """Start a block's weights on their way, and return a function that waits for them. A CPU copies too."""
    sources = [value for _, _, value in frozen]
    if not _has_streams(device):
        return [value.to(device, non_blocking=True, copy=True) for value in sources].copy
    copies, thread = [torch.empty_like(value, device=device) for value in sources], ThreadPoolExecutor(1)
    filling = thread.submit(_filled, copies, sources, torch.cuda.current_stream(device).record_event())
    thread.shutdown(wait=False)
    return filling.result


class _Fetcher:
    """Brings the offloaded weights of a list of blocks to the device, one block ahead of the one that runs."""

    def __init__(self) -> None:
        self.blocks: list[Frozen] = []
        self.ahead: dict[tuple[int, torch.device], Callable[[], list[Tensor]]] = {}

    def fetch(self, index: int, block: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Any]) -> None:
        """Give a block its weights as buffers, before it runs."""
        device = next(each for each in (*inputs, *named.values()) if isinstance(each, Tensor)).device
        copies = (self.ahead.get((index, device)) or _begin_copying(self.blocks[index], device))()
        self.ahead.clear()
        for (module, name, _), copy in zip(self.blocks[index], copies, strict=True):
            delattr(module, name)
            module.register_buffer(name, copy)
        is_recomputed = torch._C._current_graph_task_id() >= 0
        if 0 <= (following := index - 1 if is_recomputed else index + 1) < len(self.blocks):
            self.ahead[following, device] = _begin_copying(self.blocks[following], device)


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
    fetchers = defaultdict[str, _Fetcher](_Fetcher)  # one for each expert
    for prefix, block in blocks_of(network).items():
        if offload and (frozen := _remove_frozen(block)):
            _release(frozen)
            fetcher = fetchers[prefix.rpartition(".")[0]]
            block.register_forward_pre_hook(partial(fetcher.fetch, len(fetcher.blocks)), with_kwargs=True)
            fetcher.blocks.append(frozen)
            block.register_forward_hook(partial(_release, frozen), always_call=True)
        for module, name, value in _remove_frozen(block, FLOAT8):
            module.register_buffer(name, value)
