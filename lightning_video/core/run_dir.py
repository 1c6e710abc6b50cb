"""The run directory's layout, and the starters, which are run directories shipped in the package."""

import copy
import filecmp
import functools
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lightning_video.core.checkpoint_file import RECORD, DamagedError, check_format, read_checkpoint, read_record
from lightning_video.core.errors import UserError, suggestion
from lightning_video.core.files import absolute, publishing, write_text, writing

RUN_FORMAT = 1
BEST_FORMAT = 1
STARTER = "starter:"
LIVE = "@live"  # after a run's path: its last trained weights, not their moving average
BEST = "@best"  # after a run's path: the checkpoint that keep_best chose, not the newest
KEEP = ".keep"  # in place of a checkpoint's suffix: the note that says who needs it
STARTERS = Path(__file__).parents[1] / "starters"
_parsed = functools.lru_cache(32)(yaml.safe_load)  # each inherited setting reads the same config.yaml again


def locate(source: str | Path) -> Path:
    """Resolve a path or `starter:<name>`, with any `@best` or `@live`, to a file or folder."""
    source = str(source).removesuffix(LIVE)
    if source.endswith(BEST) and not absolute(source).exists():
        return RunDir.open(source.removesuffix(BEST)).best_checkpoint()
    if not source.startswith(STARTER):
        return absolute(source)
    name = source.removeprefix(STARTER)
    known = [path.name for path in STARTERS.iterdir() if path.is_dir()]
    if name not in known:
        raise UserError(f"there is no starter '{name}'; {suggestion(name, known)}")
    return STARTERS / name


def by_step(folder: Path, suffix: str) -> dict[int, Path]:
    """Return the `step_<n>` files in `folder` by step, oldest first. Files with other names are ignored."""
    named = (re.fullmatch(r"step_([0-9]{8}|[1-9][0-9]{8,})", path.stem) for path in folder.glob(f"step_*{suffix}"))
    return dict(sorted((int(name[1]), folder / f"{name[0]}{suffix}") for name in named if name))


def _is_in_run(checkpoint: Path) -> bool:
    """Whether a checkpoint lies in a run directory, not just in a Lightning project with a config.yaml."""
    if checkpoint.parent.name != "checkpoints" or not (checkpoint.parents[1] / "config.yaml").is_file():
        return False
    return (
        bool(re.fullmatch(r"step_[0-9]{8,}", checkpoint.stem)) or (checkpoint.parents[1] / "environment.json").exists()
    )


class RunDir:
    """`path` is a run directory, which stands for its newest checkpoint, or one of the checkpoints in it.

    Any other checkpoint, such as one of Lightning's `ModelCheckpoint`, is `alone`: a run that holds only itself.
    """

    def __init__(self, path: Path) -> None:
        self.chosen = path if path.suffix == ".ckpt" else None
        self.alone = self.chosen is not None and not _is_in_run(path)
        self.path = path.parents[1] if self.chosen and not self.alone else path
        self.live = False
        self.config_file = self.path if self.alone else self.path / "config.yaml"
        self.summary_file = self.path / "summary.json"
        self.environment_file = self.path / "environment.json"
        self.checkpoint_dir = self.path / "checkpoints"
        self.best_file = self.checkpoint_dir / "best.json"
        self.sample_dir = self.path / "samples"
        self.comparison_file = self.sample_dir / "comparison.mp4"
        self.sample_index_file = self.sample_dir / "index.json"
        self.prompt_dir = self.sample_dir / "prompts"
        self.prompt_index_file = self.prompt_dir / "index.json"
        self.lora_dir = self.path / "loras"
        self.metrics_file = self.path / "metrics.csv"
        self.log_file = self.path / "run.log"
        self.report_file = self.path / "report.html"

    @classmethod
    def open(cls, source: str | Path) -> "RunDir":
        if not locate(source).exists():
            raise UserError(f"'{source}' does not exist; give a run directory, or a starter such as starter:history")
        if not (run := cls(locate(source))).exists():
            raise UserError(f"'{source}' is not a run directory; give the folder that holds a run's config.yaml")
        run.live = str(source).endswith(LIVE)
        return run

    @property
    def source(self) -> str:
        """The string from which `open` gives this run again."""
        return f"{self.chosen or self.path}{LIVE * self.live}"

    def exists(self) -> bool:
        return self.path.exists() if self.alone else self.config_file.is_file()

    def write_config(self, config: dict[str, Any]) -> None:
        write_text(self.config_file, yaml.safe_dump({"format": RUN_FORMAT, **config}, sort_keys=False))

    def read_config(self) -> dict[str, Any]:
        if self.alone:
            if not isinstance(own := self.record().get("run"), dict):
                raise UserError(f"{self.path} is from before checkpoints held their settings; open it in its run")
            return own
        try:
            config = dict(copy.deepcopy(_parsed(self.config_file.read_bytes())))
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise UserError(f"{self.config_file} is not a YAML mapping; restore it. {error}") from error
        check_format(config.pop("format", None), RUN_FORMAT, self.config_file)
        for key in ("regime", "data", "trainer"):
            if not isinstance(config.get(key, {} if key == "trainer" else None), dict):
                raise UserError(f"{self.config_file} has no settings under {key}; restore it")
        return config

    def export_dir(self, format: str, step: int) -> Path:
        """Return the default export folder. It is named for the step if the usual one holds that of another."""
        if (facts := (usual := self._export_dir(format)) / "export.json").is_file():
            with suppress(ValueError, KeyError, TypeError):
                if json.loads(facts.read_bytes())["step"] != step:
                    return usual.with_name(f"{usual.name}_step{step}")
        return usual

    def _export_dir(self, format: str) -> Path:
        """A starter's is outside the installed package."""
        suffix = "" if format == "diffusers" else f"_{format}"
        if self.alone:
            return self.path.with_name(f"{self.path.stem}_export{suffix}")
        shipped = self.path.parent == STARTERS
        return Path("exports", self.path.name + suffix) if shipped else self.path / f"export{suffix}"

    def checkpoint_file(self, step: int) -> Path:
        return self.checkpoint_dir / f"step_{step:08d}.ckpt"

    def checkpoints(self) -> list[Path]:
        """List the run's checkpoints, oldest first."""
        return [self.path] if self.alone else list(by_step(self.checkpoint_dir, ".ckpt").values())

    def keep(self, checkpoint: Path, reason: str) -> None:
        """Protect a checkpoint from deletion by `keep_last`. Several runs may do so at once."""
        note, line = checkpoint.with_suffix(KEEP), reason.encode(errors="replace") + b"\n"
        with writing(note):
            if not (note.exists() and line in note.read_bytes()):
                with note.open("ab") as file:
                    file.write(line)

    def is_kept(self, checkpoint: Path) -> bool:
        return checkpoint.with_suffix(KEEP).exists() or checkpoint.name == self.best().get("checkpoint")

    def best(self) -> dict[str, Any]:
        """Return the record that `keep_best` wrote, or an empty dict."""
        try:
            best = dict(json.loads(self.best_file.read_bytes())) if self.best_file.exists() else {}
        except (TypeError, ValueError) as error:
            raise UserError(f"{self.best_file} is not a JSON mapping; restore or remove it") from error
        check_format(best.get("format", 1), BEST_FORMAT, self.best_file)
        return best

    def best_checkpoint(self) -> Path:
        if (name := self.best().get("checkpoint")) not in [path.name for path in self.checkpoints()]:
            cause = f"its best checkpoint, {name}, is gone" if name else "it has kept no best checkpoint"
            raise UserError(f"{self.path}{BEST}: {cause}; remove {BEST} for the newest, or train with keep_best")
        return self.checkpoint_dir / str(name)

    def checkpoint(self, verify: bool = True) -> dict[str, Any]:
        """Read the chosen or newest checkpoint. Pass `verify=False` to skip the checksums if no tensor is needed."""
        return self._read(lambda path: read_checkpoint(path, verify))

    def record(self) -> dict[str, Any]:
        """Read the checkpoint's metadata record, unverified and without its sample clips."""
        return dict(self._read(lambda path: {RECORD: read_record(path)})[RECORD])

    def _read(self, read: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
        if not (self.chosen or self.checkpoints()):
            raise UserError(f"{self.path} has no checkpoint yet; continue it with resume={self.path}")
        try:
            checkpoint = read(path := self.chosen or self.checkpoints()[-1])
        except DamagedError as error:
            raise UserError(f"{error}; give an earlier checkpoint's path, or resume the run") from error
        if self.chosen and (best := self.best()).get("checkpoint") == path.name and "scores" in best:
            checkpoint[RECORD]["scores"]["values"] = best["scores"]  # it was saved before it was scored
        return checkpoint

    def meanings(self, source: str) -> list[str]:
        """List the weights that `source` may have meant: itself, or any checkpoint of a run that has trained on."""
        named = source.removesuffix(LIVE)
        base = RunDir(Path(named.removesuffix(BEST)))
        earlier = base.checkpoints() if base.path.is_absolute() and base.exists() and not base.chosen else []
        return [self.pinned(source), *(f"{path}{source.removeprefix(named)}" for path in reversed(earlier))]

    def _copy_of(self, source: str) -> Path:
        if source.startswith(STARTER):
            return self.path / "starters" / source.removeprefix(STARTER)
        return self.path / "starters" / f"{zlib.crc32(os.fsencode(source)):08x}" / Path(source).name

    def pin(self, source: str) -> None:
        """Copy a starter, or a LoRA that training starts from, into the run, so that the run outlives the original."""
        if not (kept := self._copy_of(source)).exists() and not locate(source).is_relative_to(self.path / "starters"):
            with publishing(kept) as draft:
                copy_tree = functools.partial(shutil.copytree, copy_function=shutil.copyfile)
                (copy_tree if locate(source).is_dir() else shutil.copyfile)(locate(source), draft)

    def pinned(self, source: str) -> str:
        """Return this run's copy of `source` if it has one, and otherwise `source`."""
        return str(kept) if (kept := self._copy_of(source)).exists() else source

    def needed(self, source: str) -> str:
        """Return this run's copy of a starter if the installed one differs, and otherwise `source`."""
        kept, installed = Path(self.pinned(source)), STARTERS / source.removeprefix(STARTER)
        if str(kept) == source:
            return source
        files = [str(path.relative_to(kept)) for path in kept.rglob("*") if path.is_file()]
        return source if filecmp.cmpfiles(kept, installed, files, shallow=False)[0] == files else str(kept)
