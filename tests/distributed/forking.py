"""Scripts in processes that are forked from one with the large imports done, which saves each about ten seconds.

The tests of launchers and signals start whole interpreters instead.
"""

import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import contextmanager, suppress

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["lightning_video.training.run", "lightning_video.regimes", "torch.distributed.run", "torch._dynamo", "pytest"]
)


def _run(module, arguments, environment, log):
    import torch

    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(log.parent)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


@contextmanager
def forked(module, *arguments, environment, log):
    """`python -m module` in a group of its own, which is killed on the way out. Yields a wait for its status."""
    process = _FORKS.Process(target=_run, args=(module, list(map(str, arguments)), environment, log))
    process.start()

    def wait(timeout):
        process.join(timeout)
        assert process.exitcode is not None, f"the process hangs:\n{log.read_text()[-6000:]}"
        return process.exitcode

    try:
        yield wait
    finally:
        process.terminate()  # torchrun then ends its ranks
        process.join(40)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
