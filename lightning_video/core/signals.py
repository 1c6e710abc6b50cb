"""The signals that ask a run to stop."""

import os
import signal
import threading

# In rising precedence. SLURM and submitit warn with the last two, and expect a requeue even if SIGTERM follows.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


def leave_signals_to_parent(worker: int) -> None:
    """Ignore all but the parent's signals: a scheduler signals workers too, and a dead one would prevent the save."""
    if not hasattr(signal, "sigwaitinfo"):
        return
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def wait() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent:
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
