"""Writing the experiment that `prepare recipe=` has translated from another trainer's file."""

import re
import shlex
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from lightning_video.cli.command import CONF
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute, check_writable, write_text


def _is_shipped(name: str) -> bool:
    return (CONF / "experiment" / f"{name}.yaml").exists()


def output_of(recipe: Path, given: str | None) -> Path:
    """Return the file to write, after checking that it is new. By default it is named after the recipe."""
    name = re.sub(r"\W+", "_", recipe.stem, flags=re.ASCII)
    name = f"my_{name}" if _is_shipped(name) or not name[:1].isalpha() else name
    output = absolute(given or Path("my_conf", "experiment", f"{name}.yaml"))
    if output.exists() or output.suffix != ".yaml":
        raise UserError(
            f"output: {output} exists, or does not end in .yaml; give a new file, such as conf/experiment/mine.yaml"
        )
    if _is_shipped(output.stem):
        raise UserError(f"output: +experiment={output.stem} would still name this package's own; give another name")
    with about("output"):
        check_writable(output)
    return output


def write_experiment(output: Path, origin: str, tree: dict[str, Any], ignored: Mapping[str, Sequence[str]]) -> None:
    """Write the experiment, and print the names that are `ignored` under each reason."""
    text = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)
    write_text(output, f"# @package _global_\n# From {' '.join(origin.split())}.\n{text}")
    for reason, names in ignored.items():
        print(f"Ignored, since {reason}:\n{textwrap.indent(textwrap.fill(', '.join(names), 100), '    ')}")


def arguments_for(output: Path) -> str:
    """Return the arguments with which a command finds the experiment."""
    is_placed = output.parent.name == "experiment"
    folder = shlex.quote(str(output.parents[1])) if is_placed else "<the folder above an experiment/ that holds it>"
    return f"--config-dir {folder} +experiment={output.stem}"
