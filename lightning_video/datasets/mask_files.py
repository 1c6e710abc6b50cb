"""Telling masks from clips by their names, and finding each clip's mask."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from lightning_video.core.errors import UserError
from lightning_video.datasets.locating import MEDIA_SUFFIXES, folded
from lightning_video.media.pictures import IMAGE_SUFFIXES, is_clutter

_NAME = re.compile(r"(?P<clip>.+)(?P<mark>[._ -])mask(label)?")


def _entries(folder: Path) -> dict[Path, bool]:
    """Whether each entry is a folder. A folder that cannot be listed has none."""
    with suppress(OSError), os.scandir(folder) as found:
        return {folder / entry.name: entry.is_dir() for entry in found if not is_clutter(Path(entry.name))}
    return {}


def _stem(path: Path, is_folder: bool) -> str:
    return folded(path.name if is_folder else path.stem)


def _holds_only_pictures(folder: Path) -> bool:
    return {entry.suffix.lower() in IMAGE_SUFFIXES for entry in _entries(folder)} == {True}


class Masks:
    """The masks among one folder's entries: `a_mask.png` or `a-mask.mp4` beside a clip `a`, and any `a.mask.png`.

    Args:
        entries: Whether each is a folder.
        only_masks: Every picture and video here is a mask, and may have its clip's very name.
    """

    def __init__(self, entries: Mapping[Path, bool], only_masks: bool = False) -> None:
        media = {p: _stem(p, is_dir) for p, is_dir in entries.items() if is_dir or p.suffix.lower() in MEDIA_SUFFIXES}
        self.clips = {*media.values(), *(folded(path.name) for path in media)}
        self.owners: dict[Path, str] = {}  # the name that each mask gives its clip
        self._named: dict[str, list[Path]] = defaultdict(list)
        for path, stem in sorted(media.items()):
            named = _NAME.fullmatch(stem)
            is_mask = only_masks or (named and (named["mark"] == "." or named["clip"] in self.clips))
            if is_mask and (not entries[path] or _holds_only_pictures(path)):
                self.owners[path] = named["clip"] if named else stem
                for name in {stem, self.owners[path]} if only_masks else {self.owners[path]}:
                    self._named[name].append(path)

    @classmethod
    def inside(cls, folder: Path, only_masks: bool = False) -> Self:
        return cls(_entries(folder), only_masks)

    def of(self, clip: Path) -> Path | None:
        if not self.owners:
            return None
        found = self._named.get(folded(clip.name)) or self._named.get(_stem(clip, clip.is_dir()), [])
        if len(found) > 1:
            raise UserError(f"it has the masks {' and '.join(path.name for path in found)}; keep one")
        return next(iter(found), None)
