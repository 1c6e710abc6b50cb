"""Trains with `kill -9` at 20 random moments, every other one during a save. Forking saves each start its imports.

Arguments: the run directory, the number of ranks, and the `run` command's overrides.
"""

import json
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import lightning_video.cli.experiment  # noqa: F401
from tests.distributed.launching import free_port
from tests.tiny import command

run, ranks, overrides = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
chance, children = random.Random(), []


def start():
    arguments = [f"resume={run}"] if (run / "config.yaml").exists() else [*overrides, f"output_dir={run}"]
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    for rank in range(ranks):
        if child := os.fork():
            children.append(child)
            continue
        try:
            os.environ.update(place, LOCAL_RANK=str(rank))
            command("run", *arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


def wait_until(condition):
    while not condition():
        assert not any(os.waitpid(child, os.WNOHANG)[0] for child in children), "a rank ended by itself"
        time.sleep(0.0005)


def names(pattern):
    return set(run.glob(f"checkpoints/{pattern}"))


def steps_logged():
    return (run / "metrics.csv").stat().st_mtime_ns if (run / "metrics.csv").exists() else 0


drafts_left = 0
for kill in range(20):
    old_drafts, old_log = names(".partial-*"), steps_logged()
    start()
    if kill % 4 == 0:  # while starting or restoring
        time.sleep(chance.uniform(0, 2))
    else:
        wait_until(lambda old=old_log: steps_logged() != old)
        time.sleep(chance.uniform(0, 0.3))
    if kill % 2:
        wait_until(lambda old=old_drafts: names(".partial-*") - old)
    for child in children:
        os.kill(child, signal.SIGKILL)
    assert all(os.WIFSIGNALED(os.waitpid(child, 0)[1]) for child in children), "a rank ended by itself"
    children.clear()
    drafts_left += bool(names(".partial-*") - old_drafts)

start()
assert not any(os.waitpid(child, 0)[1] for child in children)
run.with_name("kills.json").write_text(json.dumps({"during_a_save": drafts_left}))
