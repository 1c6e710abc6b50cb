"""Devices: their names and their free memory."""

import torch

from lightning_video.core.errors import UserError

HOST = torch.device("cpu")


def free_bytes(device: torch.device) -> int:
    """Return what a GPU has free, with what torch has cached. It is 0 for any other device."""
    if device.type != "cuda":
        return 0
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def device_named(name: str | torch.device) -> torch.device:
    """Parse a device name, and refuse a device that this machine does not have."""
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # the error type depends on the missing backend
        cause = str(error).partition("\n")[0]
        raise UserError(f"'{name}' cannot be used here ({cause}); give cpu, or a GPU such as cuda:0") from error
