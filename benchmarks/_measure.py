"""Clocks and counters that work alike on a CPU and a GPU."""

import resource
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRECISION = "bf16-mixed" if DEVICE.type == "cuda" else "32-true"

_ATEN = torch.ops.aten
_COUNTED_AS = {
    _ATEN.addmm_: _ATEN.addmm,
    _ATEN._scaled_dot_product_flash_attention_for_cpu: _ATEN._scaled_dot_product_flash_attention,
    _ATEN._scaled_dot_product_flash_attention_for_cpu_backward: _ATEN._scaled_dot_product_flash_attention_backward,
}


def autocast() -> AbstractContextManager[Any]:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=PRECISION != "32-true")


def now() -> float:
    """Wall seconds, once the device has finished its work."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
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


def matmul_rate() -> float:
    """Operations a second in a large matrix product, at best."""
    side, dtype = (8192, torch.bfloat16) if DEVICE.type == "cuda" else (1536, torch.float32)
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
