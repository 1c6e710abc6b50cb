"""Clocks and counters that work alike on a CPU and a GPU."""

import itertools
import re
import resource
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRECISION = "bf16-mixed" if DEVICE.type == "cuda" else "32-true"

_KINDS = {
    "matmul": r"aten::(add|b)?mm",
    "attention_backward": r"aten::.*attention.*backward",
    "attention": r"aten::.*attention",
    "other": "",
}
_ATEN = torch.ops.aten
_COUNTED_AS = {
    _ATEN.addmm_: _ATEN.addmm,
    _ATEN._scaled_dot_product_flash_attention_for_cpu: _ATEN._scaled_dot_product_flash_attention,
    _ATEN._scaled_dot_product_flash_attention_for_cpu_backward: _ATEN._scaled_dot_product_flash_attention_backward,
}


def autocast(precision: str = PRECISION, device: torch.device = DEVICE) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16, enabled=precision != "32-true")


def now() -> float:
    """Wall seconds, once the device has finished its work. One CPU thread counts only the time in which it ran."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    elif torch.get_num_threads() == 1:
        return time.process_time()
    return time.perf_counter()


def seconds(work: Callable[[], Any]) -> float:
    start = now()
    work()
    return now() - start


class Flops(TorchDispatchMode):
    """Counts the operations of the matrix products, convolutions and attention that run, recomputed ones included."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if count := flop_registry.get(_COUNTED_AS.get(func.overloadpacket, func.overloadpacket)):
            self.total += count(*args, **(kwargs or {}), out_val=result)
        return result


class Profile:
    """How far the bytes of all tensors rise while it is entered, and the share of the time in each kind of kernel."""

    def __enter__(self) -> "Profile":
        on_gpu = DEVICE.type == "cuda"
        reset_peak()
        self._before = peak_mb()
        self._profiler = profile(profile_memory=not on_gpu, use_kineto=True, use_device="cuda" if on_gpu else None)
        self._profiler.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._profiler.__exit__(*error)
        changes = [(e.start_ns(), e.nbytes()) for e in self._profiler.kineto_results.events() if e.name() == "[memory]"]
        held = itertools.accumulate(size for _, size in sorted(changes, key=lambda change: change[0]))
        self.rise_mb = max(held) / 1e6 if DEVICE.type == "cpu" else peak_mb() - self._before
        times = dict.fromkeys(_KINDS, 0.0)
        for event in self._profiler.function_events:
            if event.device_type == torch.autograd.DeviceType.CPU:
                kind = next(kind for kind, pattern in _KINDS.items() if re.match(pattern, event.name))
                times[kind] += event.self_cpu_time_total if DEVICE.type == "cpu" else event.self_device_time_total
        self.shares = {kind: round(each / sum(times.values()), 3) for kind, each in times.items()}


def matmul_rate(precision: str = PRECISION) -> float:
    """Operations a second in a large matrix product, at best."""
    side, dtype = 8192 if DEVICE.type == "cuda" else 1536, torch.float32 if precision == "32-true" else torch.bfloat16
    matrix = torch.randn(side, side, device=DEVICE, dtype=dtype)
    return 2 * side**3 / min(seconds(lambda: matrix @ matrix) for _ in range(10))


def peak_mb() -> float:
    """The most that this process has held so far: tensors on a GPU, and otherwise resident memory."""
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    if sys.platform == "linux":  # where getrusage would start from the peak of the parent process
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def reset_peak() -> None:
    """Where the system allows it."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


def weights_mb(*networks: nn.Module) -> float:
    return sum(parameter.nbytes for network in networks for parameter in network.parameters()) / 1e6


def state_mb(network: nn.Module, optimizer: torch.optim.Optimizer) -> float:
    """What stays between two steps."""
    moments = (value for state in optimizer.state.values() for value in state.values())
    return weights_mb(network) + sum(x.nbytes for x in (*network.buffers(), *moments)) / 1e6


def differences(
    ours: tuple[dict[str, Tensor], Callable[[], Tensor]], stock: tuple[nn.Module, Callable[[], Tensor]]
) -> tuple[float, float]:
    """Give two LoRAs the same values. Return the largest relative difference of a residual, and of any gradient."""
    theirs = [stock[0].get_parameter(name.replace(".weight", ".default.weight")) for name in ours[0]]
    assert len(theirs) == sum(each.requires_grad for each in stock[0].parameters()), "the LoRAs adapt other layers"
    for own, other in zip(ours[0].values(), theirs, strict=True):
        other.data.copy_(own.data.normal_(std=0.02))

    def results(residual: Tensor, parameters: list[Any]) -> list[Tensor]:
        return [residual.detach(), *torch.autograd.grad(residual.square().mean(), parameters)]

    pairs = zip(results(ours[1](), list(ours[0].values())), results(stock[1](), theirs), strict=True)
    output, *gradients = (float((found - wanted).abs().max() / wanted.abs().max()) for found, wanted in pairs)
    return output, max(gradients)
