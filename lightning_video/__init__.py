"""PyTorch Lightning modules for training video models."""

from typing import TYPE_CHECKING, Any

from lightning_video.core.errors import UserError

if TYPE_CHECKING:
    from lightning_video.api import convert, fit, load, score

__all__ = ["UserError", "convert", "fit", "load", "score"]


def __getattr__(name: str) -> Any:
    """torch takes seconds to import, so a command that only reads its arguments does without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lightning_video import api

    return getattr(api, name)
