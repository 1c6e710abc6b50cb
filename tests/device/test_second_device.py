"""Runs checks.py on the emulated device. That cannot be taken out of torch again, so it gets a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = Path(__file__).with_name("checks.py")


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("chosen", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_on_a_second_device(chosen, tmp_path, request):
    line = [sys.executable, "-m", "pytest", "-q", "-m", chosen, f"--basetemp={tmp_path / 'work'}", CHECKS]
    if samples := request.config.getoption("--helios-samples"):
        line.append(f"--helios-samples={samples}")
    done = subprocess.run(line, cwd=request.config.rootpath, capture_output=True, text=True, timeout=1700)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
