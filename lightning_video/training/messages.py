"""What a run prints, and keeps in run.log."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import MemoryHandler

# The libraries' advice on choices that are ours, not the user's.
_ADVICE = (
    "does not have many workers",
    "LeafSpec",
    "returned a view tensor",
    "in eval mode at the start",
    "not resumable",
    "sync_dist=True",
    "`broadcast_buffers` is deprecated",
)

log = logging.getLogger("lightning_video")


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "Warning: " * (record.levelno == logging.WARNING) + super().format(record)


def plainly(handler: logging.Handler) -> logging.Handler:
    handler.setFormatter(_Plain())
    return handler


@contextmanager
def messages() -> Iterator[MemoryHandler]:
    """Print this package's log messages. The yielded handler buffers them until it is given a target."""
    kept, lightning = MemoryHandler(1), [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    handlers = [kept] if log.hasHandlers() else [kept, plainly(logging.StreamHandler(sys.stdout))]
    levels = {logger: logger.level for logger in (log, *lightning)}
    for logger in levels:
        logger.setLevel(logging.INFO if logger is log else logging.WARNING)
    for handler in handlers:
        log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            for text in _ADVICE:
                warnings.filterwarnings("ignore", f"(?s).*{text}")
            yield kept
    finally:
        for handler in handlers:
            log.removeHandler(handler)
        if kept.target is not None:
            kept.flush()
            kept.target.close()
        for logger, level in levels.items():
            logger.setLevel(level)
