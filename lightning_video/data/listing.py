"""Finding clips and their captions: a folder with sidecar text files, or a Helios manifest."""

import codecs
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lightning_video.core.errors import UserError
from lightning_video.core.video_in import VIDEO_SUFFIXES, frame_rate, is_clutter, natural_order


class Sample(NamedTuple):
    path: Path
    caption: str
    fps: float
    cut: tuple[int, ...] | None = None  # frames [first, end)
    crop: tuple[int, ...] | None = None  # x0, x1, y0, y1


class Skipped(NamedTuple):
    path: Path
    reason: str


class Scan(NamedTuple):
    samples: list[Sample]
    skipped: list[Skipped]


def read_text(path: Path) -> str:
    """Text as editors save it: UTF-8, UTF-16 or UTF-32 with a byte-order mark, or Windows-1252."""
    raw = path.read_bytes()
    encodings = ["utf-8-sig", "cp1252"]
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    for encoding in encodings:
        try:
            if "\0" not in (text := raw.decode(encoding)):
                return text
        except UnicodeError:
            continue
    raise UserError(f"{path} is in an unknown text encoding; save it as UTF-8")


def _caption(text: str, where: str) -> str:
    if not text.strip():
        raise UserError(f"its caption is empty; write one in {where}")
    return " ".join(text.split())


def files_under(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = [n for n in sorted(folders) if not is_clutter(Path(n)) and Path(parent, n).resolve() not in seen]
        yield from (Path(parent, name) for name in names if not is_clutter(Path(name)))


def _scan_sidecars(clips: list[Path], files: list[Path]) -> Scan:
    texts = {(p.parent, p.stem.casefold()): p for p in files if p.suffix.lower() == ".txt"}
    result = Scan([], [])
    for clip in clips:
        sidecar = texts.get((clip.parent, clip.name.casefold())) or texts.get((clip.parent, clip.stem.casefold()))
        try:
            if sidecar is None:
                raise UserError(f"it has no caption; write one in {clip.stem}.txt beside it")
            result.samples.append(Sample(clip, _caption(read_text(sidecar), sidecar.name), frame_rate(clip)))
        except (UserError, OSError) as error:
            result.skipped.append(Skipped(clip, str(error)))
    return result


def _ranges(entry: dict[str, Any], key: str, layout: str) -> tuple[int, ...] | None:
    if (values := entry.get(key)) is None:
        return None
    whole = isinstance(values, list) and all(isinstance(v, int | float) and v >= 0 and v % 1 == 0 for v in values)
    if not whole or len(values) != layout.count(",") + 1 or any(map(lambda a, b: a >= b, values[::2], values[1::2])):
        raise UserError(f"its {key} is {values}; write [{layout}] as rising whole numbers")
    return tuple(int(value) for value in values)


def _listed_file(manifest: Path, name: str) -> Path:
    name = name.replace("\\", "/")
    places = [manifest.parent / name, manifest.parent / "videos" / name]
    return next((path for path in places if path.is_file()), places[0])


def _read_manifest(manifest: Path) -> list[Any]:
    try:
        entries = json.loads(read_text(manifest))
    except json.JSONDecodeError as error:
        raise UserError(f"{manifest} is not valid JSON (line {error.lineno}: {error.msg}); correct it") from error
    if not isinstance(entries, list) or not any(isinstance(e, dict) and {"path", "cap"} <= set(e) for e in entries):
        raise UserError(f'{manifest} is not a Helios manifest; write a list of {{"path": ..., "cap": [...]}}')
    return entries


def _scan_manifest(manifest: Path) -> Scan:
    result = Scan([], [])
    for number, entry in enumerate(_read_manifest(manifest), 1):
        where = f"entry {number} of {manifest.name}"
        if not isinstance(entry, dict) or not isinstance(entry.get("path"), str):
            result.skipped.append(Skipped(manifest, f'{where} has no "path"; add one'))
            continue
        path, captions = _listed_file(manifest, entry["path"]), entry.get("cap")
        text = captions[0] if isinstance(captions, list) and captions else captions
        try:
            if not path.is_file():
                raise UserError(f"the file was not found; correct the path in {where}")
            caption = _caption(text if isinstance(text, str) else "", where)
            cut, crop = _ranges(entry, "cut", "first, end"), _ranges(entry, "crop", "x0, x1, y0, y1")
            result.samples.append(Sample(path, caption, frame_rate(path), cut, crop))
        except UserError as error:
            result.skipped.append(Skipped(path, str(error)))
    return result


def _looks_like_manifest(path: Path) -> bool:
    """By its keys, so that a manifest with a syntax error is reported and not passed over."""
    if path.suffix.lower() != ".json":
        return False
    start = path.read_bytes()[:65536].replace(b"\0", b"")
    return b'"cap"' in start and b'"path"' in start


def scan(path: str | Path) -> Scan:
    """The usable clips under a folder or in a manifest, and why each of the others is not. Only headers are read.

    A folder with a Helios manifest directly in it is read through that manifest.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"'{path}' does not exist; give a folder of clips or a Helios manifest")
    if path.is_file():
        if path.suffix.lower() != ".json":
            raise UserError(f"'{path}' is neither a folder nor a .json manifest; give the folder that holds the clips")
        return _scan_manifest(path)
    files = sorted(files_under(path), key=natural_order)
    clips = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]
    manifests = [file for file in files if file.parent == path and _looks_like_manifest(file)]
    if not manifests:
        return _scan_sidecars(clips, files)
    if len(manifests) > 1:
        raise UserError(f"'{path}' holds the manifests {', '.join(m.name for m in manifests)}; give the one to use")
    result = _scan_manifest(manifests[0])
    listed = {item.path.resolve() for group in result for item in group}
    reason = f"it is not listed in {manifests[0].name}; add it there"
    result.skipped.extend(Skipped(clip, reason) for clip in clips if clip.resolve() not in listed)
    return result
