"""The main command runs from an installed copy, away from the checkout. Dependencies are this environment's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny import overrides, summary

ROOT = Path(__file__).parents[2]


def python(*arguments, **settings):
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, timeout=400, **settings)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_copy(source, tmp_path):
    site, package = tmp_path / "site", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)  # by way of the source archive
        (package,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, package)

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = python("-c", "from lightning_video.cli.command import CONF; print(CONF)", capture_output=True, **elsewhere)
    assert where.stdout.decode().strip() == str(site / "lightning_video" / "conf")
    python("-m", "lightning_video.run", *overrides("dmd"), **elsewhere)
    (run,) = tmp_path.glob("runs/dmd/*")
    assert summary(run)["step"] == 2
