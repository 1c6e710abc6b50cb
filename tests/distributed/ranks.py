"""Runs many `run` commands on the ranks of one launch, since starting a rank takes longer than a tiny run.

The argument is a JSON file of {name: {"arguments": [...], "fault": ...}}. Each rank writes how each one ended.
"""

import contextlib
import io
import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

from lightning_video.cli.command import long_lived

with long_lived():
    import cpuinfo
    import torch

    from tests.distributed import faults
    from tests.distributed.launching import rewind
    from tests.tiny import command

# DeepSpeed then asks lscpu. py-cpuinfo's busy wait can starve two cores for minutes.
cpuinfo.get_cpu_info = mock.Mock(side_effect=OSError)
plan, rank, outcomes = Path(sys.argv[1]), int(os.environ["RANK"]), {}
for name, case in json.loads(plan.read_text()).items():
    if "rewind" in case and rank == 0:
        rewind(*map(Path, case["rewind"]))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    errors, status, began = io.StringIO(), 0, time.monotonic()
    with contextlib.redirect_stderr(errors), getattr(faults, case.get("fault") or "none")(rank) as notes:
        try:
            command("run", *case["arguments"])
        except SystemExit as stop:
            status = stop.code
    message = errors.getvalue().partition("Error: ")[2]
    outcomes[name] = {"status": status, "message": message, "notes": notes, "seconds": time.monotonic() - began}
    plan.with_name(f"{plan.stem}_rank{rank}.json").write_text(json.dumps(outcomes, default=repr))
