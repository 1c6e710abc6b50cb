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

# SLURM and submitit warn of a time limit or a preemption with the last two.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class StopSignals:
    """A context that restores the handlers that were there before it."""

    def __init__(self) -> None:
        self.received = 0  # by this process
        self.stopped_by = 0  # as all ranks have agreed

    def __enter__(self) -> Self:
        in_main = threading.current_thread() is threading.main_thread()
        self.earlier: dict[int, Any] = {number: signal.getsignal(number) for number in _SIGNALS if in_main}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self.earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def listen(self) -> None:
        for number in self.earlier:
            signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        # Launchers pass a terminal's Ctrl-C on to ranks that have had it already, so a repeat must not force an end.
        self.received = number

    def agreed(self, strategy: Strategy) -> bool:
        """Whether any rank has had a signal. Every rank must ask at the same point."""
        number = torch.tensor(self.received, device=strategy.root_device)
        self.stopped_by = int(strategy.reduce(number, reduce_op="max"))
        return bool(self.stopped_by)

    def hand_on(self) -> None:
        """Let a scheduler's own handler, such as submitit's, requeue the job now that it is saved."""
        if self.stopped_by not in (signal.SIGINT, signal.SIGTERM) and callable(
            handler := self.earlier.get(self.stopped_by)
        ):
            handler(self.stopped_by, None)
