"""Finding the file that a manifest names, even if the manifest was written on another system."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from urllib.parse import unquote

from lightning_video.core.errors import UserError
from lightning_video.media.video_in import IMAGE_SUFFIXES, VIDEO_SUFFIXES

MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES
_SUBFOLDERS = ("", "videos", "clips", "images")  # where bare names are looked for


def is_media(name: str) -> bool:
    return PurePath(name.strip().strip("\"'")).suffix.lower() in MEDIA_SUFFIXES


def folded(name: str) -> str:
    """Fold case and Unicode form, as Windows and macOS do when they compare names."""
    return unicodedata.normalize("NFC", name).casefold()


class Locator:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._listings: dict[Path, dict[str, list[Path]]] = {}
        self._moved: dict[Path, str] = {}

    def _matches(self, folder: Path, name: str) -> list[Path]:
        """The entries with this name in any case or Unicode form, or else the media files with this stem."""
        if folder not in self._listings:
            names = self._listings[folder] = defaultdict(list)
            for path in sorted(folder.iterdir()) if os.access(folder, os.R_OK) and folder.is_dir() else ():
                names[folded(path.name)].append(path)
                if path.suffix.lower() in MEDIA_SUFFIXES:
                    names[f"{folded(path.stem)}/"].append(path)
        return self._listings[folder].get(folded(name)) or self._listings[folder].get(f"{folded(name)}/", [])

    def _follow(self, path: Path, parts: Sequence[str]) -> Path | None:
        for part in parts:
            found = [path / part] if os.access(path / part, os.F_OK) else self._matches(path, part)
            if len(found) > 1:
                raise UserError(f"'{part}' could be {' or '.join(p.name for p in found)}; write the exact name")
            if not found:
                return None
            (path,) = found
        return path

    def _candidates(self, name: str, parts: list[str], rooted: bool) -> Iterator[tuple[Path, Sequence[str], bool]]:
        """Yield each start folder, the path parts to follow from it, and whether that assumes a moved dataset."""
        if rooted:
            yield Path(os.path.expanduser(name)).parent, parts[-1:], False  # noqa: PTH111 (it must not raise)
        for first in range(len(parts) if rooted else 1):
            for subfolder in _SUBFOLDERS:
                yield self.folder, [subfolder, *parts[first:]], rooted
        if not rooted and folded(parts[0]) == folded(self.folder.absolute().name):
            yield self.folder, parts[1:], False

    def written(self, name: str) -> Path:
        return self.folder / _posix(name)

    def find(self, name: str) -> Path | None:
        """Find `name`. A missing absolute path is matched by its longest suffix that exists beside the manifest."""
        name = _posix(name)
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if not parts or "://" in name or "\0" in name:
            return None
        for start, rest, moved in self._candidates(name, parts, bool(re.match(r"/|~/|[A-Za-z]:/", name))):
            if (path := self._follow(start, rest)) is not None:
                if moved and self._moved.setdefault(path, folded(name)) != folded(name):
                    return None  # another path has been matched to that file
                return path
        return None


def _posix(name: str) -> str:
    name = name.strip()
    name = name[1:-1] if name[:1] + name[-1:] in ('""', "''") else name
    return (unquote(name[7:]) if name.lower().startswith("file://") else name).replace("\\", "/")
