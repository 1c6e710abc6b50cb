"""The `run` command with a fault, named by the environment so that the ranks that Lightning starts have it too."""

import os
import sys

from lightning_video.cli.command import long_lived

with long_lived():
    from tests.distributed import faults
    from tests.tiny import command

with getattr(faults, os.environ["FAULT"])(int(os.environ.get("LOCAL_RANK", 0))):
    command("run", *sys.argv[1:])
