"""Stopping on a signal, between two steps and on all ranks at once.

Lightning's own SIGTERM handler saves nothing, exits with status 0, and broadcasts from inside the handler,
which hangs several ranks.
"""

import signal
import threading
from types import FrameType
from typing import Any, Self

import torch
from lightning.pytorch.strategies import Strategy

from lightning_video.core.signals import STOP_SIGNALS

_ORDER = [0, *STOP_SIGNALS]


class StopSignals:
    """Records stop signals. As a context manager, it restores the earlier handlers on exit."""

    def __init__(self) -> None:
        self.received = 0  # the signal that this process has received
        self.stopped_by = 0  # the signal that all ranks have agreed to stop for

    def __enter__(self) -> Self:
        in_main = threading.current_thread() is threading.main_thread()
        self.earlier: dict[int, Any] = {number: signal.getsignal(number) for number in STOP_SIGNALS if in_main}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self.earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def listen(self) -> None:
        for number in self.earlier:
            signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        # Launchers pass a terminal's Ctrl-C on to ranks that have had it already, so a repeat must not force an end.
        self.received = max(self.received, number, key=_ORDER.index)

    def agreed(self, strategy: Strategy) -> bool:
        """Whether any rank has had a signal. Every rank must ask at the same point."""
        precedence = torch.tensor(_ORDER.index(self.received), device=strategy.root_device)
        self.stopped_by = _ORDER[int(strategy.reduce(precedence, reduce_op="max"))]
        return bool(self.stopped_by)

    def hand_on(self) -> None:
        """Let a scheduler's own handler, such as submitit's, requeue the job now that it is saved."""
        number = max(self.received, self.stopped_by, key=_ORDER.index)
        if number not in (signal.SIGINT, signal.SIGTERM) and callable(handler := self.earlier.get(number)):
            handler(number, None)
