"""Recognising this package's own output, which a search for data skips so that no model trains on its own videos."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from lightning_video.datasets.text_files import start_of

GENERATED = ".generated"  # marks a folder of videos that were made from a file of prompts
_FORMAT = r'(?m)^  "format": \d'
# Each is: the writer, a file that identifies it, patterns in that file, and a pattern for the names that it writes.
_KINDS = (
    ("a run", "config.yaml", (r"(?m)^format: \d", r"(?m)^regime:"), r".*"),
    ("an export", "export.json", (_FORMAT, '"regime": '), r".*"),
    ("a sweep", "jobs/0.json", (_FORMAT, '"overrides": '), r"jobs|sweep\.csv"),
    ("an evaluation", "scores.json", (_FORMAT, '"scores": '), r"scores\.json|videos(\.csv)?|comparison\.mp4"),
    ("prepare", "report.json", (_FORMAT, '"kept": '), r"report\.json|contact_sheet.*\.png"),
)


def written_in(folder: Path, names: Collection[str]) -> tuple[str, set[str]]:
    """Given a folder's `names`, return which of our commands wrote there, and the names that are its output."""
    for kind, record, signs, taken in _KINDS:
        if record.partition("/")[0] in names:
            start = start_of(folder / record, 2**16)
            if all(re.search(sign, start) for sign in signs):
                return kind, {name for name in names if re.fullmatch(taken, name, re.DOTALL)}
    return "", set()


def is_generated(folder: Path) -> bool:
    return os.path.lexists(folder / GENERATED)


def reason(kind: str) -> str:
    return f"what {kind} wrote there is not taken for data; to train on such videos, give the folder that holds them"
