"""Probing a file by decoding it once, and finding the part of it that a sample uses."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch

from lightning_video.core.errors import UserError
from lightning_video.datasets.cache import Cache
from lightning_video.datasets.listing import Sample, Scan, Skipped, listed
from lightning_video.media import limits
from lightning_video.media.pictures import frame_files
from lightning_video.media.video_in import IMAGE_SUFFIXES, lazy_frames

READER = 2  # part of cache keys: raise it whenever the same file would give different pixels
SHORTEST = 5  # frames of the shortest 4n + 1 clip that is not a still
_NTSC = (23.976, 29.97, 59.94, 119.88)

log = logging.getLogger(__name__)


class FileInfo(NamedTuple):
    times: np.ndarray  # each frame's time in seconds
    height: int = 0
    width: int = 0
    content: str = ""  # a hash of the bytes
    notes: tuple[str, ...] = ()
    fault: str = ""


class Part(NamedTuple):
    """The frames that a sample takes from its file."""

    times: np.ndarray
    height: int
    width: int
    fps: float | None  # None for stills and frame folders, which take whatever rate is trained at
    notes: tuple[str, ...]


def _files(path: Path) -> list[Path]:
    return frame_files(path) if path.is_dir() else [path]


def stamp(path: Path) -> str:
    """A hash that changes when the file does. It includes ctime, to catch an edit that restores mtime."""
    states = [(file.name, (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in _files(path)]
    return hashlib.sha256(repr((str(path), states)).encode()).hexdigest()


def hash_of(path: Path) -> str:
    digest = hashlib.sha256()
    for file in _files(path):
        with file.open("rb") as opened:
            digest.update(hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()


def _probe(path: Path, hashed: bool) -> FileInfo:
    notes, times, size = list[str](), list[float](), (0, 0)
    try:
        for shown in lazy_frames(path, notes.append):
            if not times:
                shown.pixels(max(min(shown.size) // 16, 1))  # a file may decode and still fail to convert to RGB
            times.append(shown.time)
            size = shown.size
    except UserError as error:
        if isinstance(error.__cause__, OSError) and error.__cause__.errno and error.__cause__.errno > 0:
            raise  # an OS error may be transient, so it is not cached
        return FileInfo(np.zeros(0), fault=str(error))
    return FileInfo(np.array(times), *size, hash_of(path) if hashed else "", tuple(notes))


def _key(path: Path) -> tuple[int, str, str]:
    return READER, av.__version__, stamp(path)


def recalled(path: Path, cache: Cache) -> FileInfo | None:
    if (found := cache.recall("files", _key(path))) is None:
        return None
    times, rest = found
    return FileInfo(times.numpy(), **rest | {"notes": tuple(rest["notes"])})


def content_of(path: Path, cache: Cache | None) -> str:
    """The hash that `probe` gives, without decoding. It is empty for a file that cannot be read."""
    try:
        return facts.content if cache and (facts := recalled(path, cache)) and facts.content else hash_of(path)
    except (UserError, OSError):
        return ""


def probe(path: Path, cache: Cache | None) -> FileInfo:
    """Decode a file to learn its frame times and size. With a cache, an unchanged file is decoded only once."""
    try:
        if cache is None:
            return _probe(path, hashed=False)
        if (facts := recalled(path, cache)) is None:
            key, facts = _key(path), _probe(path, hashed=True)
            rest = {name: value for name, value in facts._asdict().items() if name != "times"}
            cache.remember("files", key, torch.from_numpy(facts.times), rest)
        return facts
    except UserError as error:
        return FileInfo(np.zeros(0), fault=str(error))
    except OSError as error:
        return FileInfo(np.zeros(0), fault=f"it cannot be read ({error.strerror}); restore or remove it")


def usual_rate(times: np.ndarray) -> float:
    """The typical frame rate, snapped to a standard one so that adding a clip seldom changes a folder's rate."""
    gaps = np.diff(times)
    middle = np.sort(gaps)[len(gaps) // 2]
    rate = float(1 / gaps[np.abs(gaps - middle) < 0.3 * middle].mean())
    if ntsc := [each for each in _NTSC if abs(rate / each - 1) < 2e-4]:
        return ntsc[0]
    return float(round(rate)) if abs(round(rate) / rate - 1) < 0.02 else float(f"{rate:.3g}")


def cropped_size(sample: Sample, height: int, width: int) -> tuple[int, int]:
    left, right, top, bottom = sample.crop or (0, width, 0, height)
    if right > width or bottom > height:
        raise UserError(
            f"its crop {[left, right, top, bottom]} leaves the frame, which is {width} wide and {height} high; "
            "write [x0, x1, y0, y1]"
        )
    return bottom - top, right - left


def part_of(sample: Sample, facts: FileInfo) -> Part:
    """Apply the sample's cut and crop, and refuse a sample that no regime could use."""
    if facts.fault:
        raise UserError(facts.fault)
    times, notes, count = facts.times[slice(*sample.cut or (None,))], facts.notes, len(facts.times)
    is_still = count == 1 and (sample.path.is_dir() or sample.path.suffix.lower() in {*IMAGE_SUFFIXES, ".gif"})
    if len(times) < (1 if is_still else SHORTEST):
        within = f" in its cut {list(sample.cut)}, of {count} in all," if sample.cut else ""
        raise UserError(f"it is too short: it has {len(times)} frames{within} and needs at least {SHORTEST}")
    if sample.cut and count < sample.cut[1] < limits.MOST_FRAMES:
        notes += (f"{sample.path} ends after {count} frames, inside its cut {list(sample.cut)}; those are used.",)
    fps = None if is_still or sample.path.is_dir() else usual_rate(times)
    return Part(times, *cropped_size(sample, facts.height, facts.width), fps, notes)


def _usable(samples: Iterable[Sample], skipped: list[Skipped]) -> Iterator[Sample]:
    path, facts = None, FileInfo(np.zeros(0))
    for sample in samples:
        if sample.path != path:
            path, facts = sample.path, probe(sample.path, None)
        try:
            for note in part_of(sample, facts).notes:
                log.warning(note)
            yield sample
        except UserError as error:
            skipped.append(Skipped(sample.path, str(error)))


def scan(path: str | Path) -> Scan:
    """The usable clips of a folder or a manifest, and why each of the others is not. Every clip is decoded."""
    samples, skipped = listed(path)
    return Scan(list(_usable(samples, skipped)), skipped)
