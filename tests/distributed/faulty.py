"""The `run` command with a fault, named by the environment so that the ranks that Lightning starts have it too."""

import os
import sys

from tests.distributed import faults
from tests.tiny import command

with getattr(faults, os.environ["FAULT"])(int(os.environ.get("LOCAL_RANK", 0))):
    command("run", *sys.argv[1:])
