"""Safely reading other programs' `torch.save` files. Only tensors, plain values and Pillow pictures are unpickled."""

import pickle
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from lightning_video.core.errors import UserError


def read_pickle(path: Path, *keys: str) -> dict[str, Any]:
    """Load a dictionary that must have these keys. Its tensors are memory-mapped."""
    try:
        with torch.serialization.safe_globals([Image.Image]):
            found = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} holds objects that could run code, so it is not opened; save plain tensors") from error
    except (RuntimeError, OSError, EOFError) as error:
        raise UserError(f"{path} is missing, damaged or not from torch.save; restore or remove it") from error
    if missing := [key for key in keys if not isinstance(found, dict) or key not in found]:
        raise UserError(f"{path} has no '{missing[0]}', so it is another kind of file; move it elsewhere")
    return dict(found)
