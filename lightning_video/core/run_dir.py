"""The run directory: its layout and formats, and the starters, which are run directories shipped in the package."""

import shutil
from pathlib import Path
from typing import Any

import torch
import yaml

from lightning_video.core.errors import UserError, suggestion
from lightning_video.core.files import absolute, publishing, write_text

RUN_FORMAT = 1
CHECKPOINT_FORMAT = 1
RECORD = "lightning_video"  # the checkpoint entry that describes the rest of it
STARTER = "starter:"
STARTERS = Path(__file__).parents[1] / "starters"


def locate(source: str | Path) -> Path:
    """The folder that a path or `starter:<name>` stands for."""
    if not str(source).startswith(STARTER):
        return absolute(source)
    name = str(source).removeprefix(STARTER)
    known = [path.name for path in STARTERS.iterdir() if path.is_dir()]
    if name not in known:
        raise UserError(f"there is no starter '{name}'; {suggestion(name, known)}")
    return STARTERS / name


def check_format(found: Any, newest: int, path: Path) -> None:
    if not isinstance(found, int):
        raise UserError(f"{path} was not written by lightning_video: it has no format version")
    if found > newest:
        raise UserError(f"{path} has format {found}, and this release reads up to {newest}; upgrade lightning_video")


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Map a checkpoint into memory. It holds only tensors and plain values, so nothing in it is executed."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # a damaged archive fails in many ways
        raise UserError(f"{path} is damaged ({type(error).__name__}); move it away to use the one before") from error
    check_format(checkpoint.get(RECORD, {}).get("format"), CHECKPOINT_FORMAT, path)
    return checkpoint


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.yaml"
        self.summary_file = path / "summary.json"
        self.environment_file = path / "environment.json"
        self.checkpoint_dir = path / "checkpoints"
        self.sample_dir = path / "samples"
        self.comparison_file = self.sample_dir / "comparison.mp4"

    @classmethod
    def open(cls, source: str | Path) -> "RunDir":
        run = cls(locate(source))
        if not run.path.exists():
            raise UserError(f"'{source}' does not exist; give a run directory, or a starter such as starter:history")
        if not run.exists():
            raise UserError(f"'{source}' is not a run directory; give the folder that holds a run's config.yaml")
        return run

    def exists(self) -> bool:
        return self.config_file.is_file()

    def write_config(self, config: dict[str, Any]) -> None:
        write_text(self.config_file, yaml.safe_dump({"format": RUN_FORMAT, **config}, sort_keys=False))

    def read_config(self) -> dict[str, Any]:
        try:
            config = dict(yaml.safe_load(self.config_file.read_bytes()))
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise UserError(f"{self.config_file} is not a YAML mapping; restore it. {error}") from error
        check_format(config.pop("format", None), RUN_FORMAT, self.config_file)
        return config

    def checkpoint_file(self, step: int) -> Path:
        return self.checkpoint_dir / f"step_{step:08d}.ckpt"

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.checkpoint_dir.glob("step_*.ckpt"))

    def newest(self) -> dict[str, Any]:
        if not self.checkpoints():
            raise UserError(f"{self.path} has no checkpoint yet; continue it with resume={self.path}")
        return read_checkpoint(self.checkpoints()[-1])

    def pin(self, source: str) -> None:
        """Copy a starter into the run, so that the run outlives the release whose starters it was built on."""
        kept = self.path / "starters" / source.removeprefix(STARTER)
        if source.startswith(STARTER) and not kept.exists():
            with publishing(kept) as draft:
                shutil.copytree(locate(source), draft, copy_function=shutil.copyfile)

    def pinned(self, source: str) -> str:
        """`source` as this run knows it: its own copy, for a starter."""
        kept = self.path / "starters" / source.removeprefix(STARTER)
        return str(kept) if source.startswith(STARTER) and kept.exists() else source
