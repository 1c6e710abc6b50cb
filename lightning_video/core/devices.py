"""Devices: their names and their free memory."""

import os

import torch

from lightning_video.core.errors import UserError

HOST = torch.device("cpu")


def free_bytes(device: torch.device) -> int:
    """Return what a GPU has free, with what torch has cached. It is 0 for any other device."""
    if device.type != "cuda":
        return 0
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def best_device() -> torch.device:
    """Return a GPU if there is one. Each rank of a launch gets its own, or all would load a model onto the first."""
    if not torch.cuda.is_available():
        return HOST
    rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
    return torch.device(f"cuda:{rank % torch.cuda.device_count()}" if rank else "cuda")


def device_named(name: str | torch.device) -> torch.device:
    """Parse a device name, and refuse a device that this machine does not have."""
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # the error type depends on the missing backend
        cause = str(error).partition("\n")[0]
        raise UserError(f"'{name}' cannot be used here ({cause}); give cpu, or a GPU such as cuda:0") from error
