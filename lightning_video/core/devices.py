"""Parsing device names."""

import torch

from lightning_video.core.errors import UserError

HOST = torch.device("cpu")


def device_named(name: str | torch.device) -> torch.device:
    """Parse a device name, and refuse a device that this machine does not have."""
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # the error type depends on the missing backend
        cause = str(error).partition("\n")[0]
        raise UserError(f"'{name}' cannot be used here ({cause}); give cpu, or a GPU such as cuda:0") from error
