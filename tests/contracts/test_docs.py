"""The docs and `--help` keep in step with the code. tests/learning/test_commands.py runs their commands."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_video import regimes
from lightning_video.cli import reference
from lightning_video.cli.command import CONF
from lightning_video.cli.help import summary_of
from tests.tiny import EXPERIMENTS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_config_reference_is_that_of_the_code():
    written = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "docs" / "reference").iterdir()}
    assert written == reference.pages(), "run `make reference`"


def test_every_setting_says_what_it_means():
    assert not reference.unexplained()


def test_every_regime_has_a_page():
    names = {name.removesuffix("Regime").lower() for name in regimes.__all__} - {""}
    renamed = {
        "imageremoval": "removal_image",
        "distillation": "development",  # a base for methods of your own
    }
    renamed |= dict.fromkeys(("token", "tokenimage", "tokeninterpolation"), "tokens")
    renamed |= dict.fromkeys(("dcm", "scm", "rcm", "anyflow"), "consistency")
    assert {renamed.get(name, name) for name in names} <= {page.stem for page in PAGES}


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("name", ["run", "prepare", "generate", "evaluate", "export", "caption"])
def test_help_needs_no_heavy_import(name):
    line = [sys.executable, "-X", "importtime", "-m", f"lightning_video.{name}", "--help"]
    done = subprocess.run(line, capture_output=True, encoding="utf-8", check=True, cwd=ROOT)
    assert not re.search(r"\| +(torch|numpy|lightning)$", done.stderr, re.MULTILINE)
    assert "Settings" in done.stdout
    for experiment in EXPERIMENTS * (name == "run"):
        summary = summary_of(CONF / "experiment" / f"{experiment}.yaml")
        assert summary.endswith(".")
        assert re.search(rf"(?m)^  {experiment} +{re.escape(summary)}$", done.stdout)
