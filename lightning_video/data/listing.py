"""Finding clips and their captions, from names and text alone: sidecar files, frame folders and manifests."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from lightning_video.core import limits
from lightning_video.core.errors import UserError
from lightning_video.core.video_in import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_clutter, natural_order
from lightning_video.data import manifests
from lightning_video.data.locating import Locator, folded
from lightning_video.data.manifests import MEDIA_SUFFIXES, Row
from lightning_video.data.text_files import read_text

_SIDECARS = (".txt", ".caption", ".txt.txt", ".json")  # Windows hides the first .txt from whoever adds a second
_INSIDE = ("caption", "prompt")  # a frame folder's caption may lie in it, under these names
_TABLES = (*manifests.TABLE_SUFFIXES, *manifests.JSON_SUFFIXES, ".xlsx", ".xls", ".ods", ".parquet")
UNREAD = "it is not read as a manifest; save it as .csv or .jsonl, with the columns path and caption"


class Sample(NamedTuple):
    path: Path
    caption: str
    cut: tuple[int, ...] | None = None  # frames [first, end)
    crop: tuple[int, ...] | None = None  # x0, x1, y0, y1
    labelled_by: str = ""  # the model that wrote the caption, if it is marked as model-labelled


class Skipped(NamedTuple):
    path: Path
    reason: str


class Uncaptioned(Skipped):
    """A sample that lacks only its caption."""

    sample: Sample
    takes_sidecar: bool  # whether a new file beside it would be read

    @classmethod
    def of(cls, sample: Sample, reason: str, takes_sidecar: bool = False) -> Self:
        found = cls(sample.path, reason)
        found.sample, found.takes_sidecar = sample, takes_sidecar
        return found


class Scan(NamedTuple):
    samples: list[Sample]
    skipped: list[Skipped]


Found = Iterator[Sample | Skipped]


def _captioned(sample: Sample, where: str) -> Sample | Skipped:
    if not sample.caption.strip():
        return Uncaptioned.of(sample, f"its caption is empty; write one in {where}")
    text = sample.caption.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
    return sample._replace(caption=" ".join(text.split()))


def _ranges(values: Any, key: str, layout: str) -> tuple[int, ...] | None:
    if isinstance(values, str):
        values = re.findall(r"[^\s,;\[\]()]+", values) or None
    if values is None:
        return None
    if isinstance(values, list):
        values = [int(v) if isinstance(v, str) and v.isdecimal() else v for v in values]
    whole = isinstance(values, list) and all(isinstance(v, int | float) and v >= 0 and v % 1 == 0 for v in values)
    if not whole or len(values) != layout.count(",") + 1 or any(map(lambda a, b: a >= b, values[::2], values[1::2])):
        raise UserError(f"its {key} is {values}; write [{layout}] as rising whole numbers")
    return tuple(int(value) for value in values)


def _from_row(row: Row, manifest: Path, locator: Locator) -> Sample | Skipped:
    if row.fault:
        return Skipped(manifest, row.fault)
    path = locator.written(row.name)
    try:
        if (found := locator.find(row.name)) is None:
            raise UserError(f"the file was not found; correct the path in {row.where}")
        path = found
        cut, crop = _ranges(row.cut, "cut", "first, end"), _ranges(row.crop, "crop", "x0, x1, y0, y1")
        return _captioned(Sample(path, row.caption, cut, crop, row.labelled_by), row.where)
    except UserError as error:
        return Skipped(path, str(error))


def rows_of(manifest: Path) -> list[tuple[Row, Sample | Skipped]]:
    """Each row, with what it gives."""
    try:
        rows, locator = manifests.read_rows(manifest), Locator(manifest.parent)
    except OSError as error:
        raise UserError(f"{manifest} cannot be read ({error.strerror}); correct its permissions") from error
    forks = ("._", ".DS_Store")  # which a script on a Mac lists; any other name is meant
    meant = (row for row in rows if not locator.written(row.name or "-").name.startswith(forks))
    return [(row, _from_row(row, manifest, locator)) for row in meant]


def _is_marked(sidecar: Path) -> bool:
    with suppress(OSError, ValueError):
        if sidecar.suffix.lower() == ".json" and isinstance(record := json.loads(manifests.start_of(sidecar)), dict):
            return bool(manifests.labeller_in(record))
    return False


def _preferred(sidecars: Iterable[Path | None]) -> Path | None:
    """The first, but one that a model wrote comes last."""
    found = list(dict.fromkeys(filter(None, sidecars)))
    return min(found, key=_is_marked) if len(found) > 1 else next(iter(found), None)


class Folder:
    """What one folder holds, without clutter and in natural order."""

    def __init__(self, path: Path) -> None:
        with os.scandir(path) as found:
            entries = {path / entry.name: entry.is_dir() for entry in found if not is_clutter(Path(entry.name))}
        order = sorted(sorted(entries), key=lambda entry: natural_order(Path(entry.name)))
        self.path, self.folders = path, [entry for entry in order if entries[entry]]
        self.files = [entry for entry in order if not entries[entry]]
        self.media = [file for file in self.files if file.suffix.lower() in MEDIA_SUFFIXES]
        self._named: dict[str, Path] = {folded(file.name): file for file in self.files}
        self._named |= {f"/{file.name}": file for file in self.files}

    def sidecar(self, *names: str) -> Path | None:
        """The exact name wins over one in another case."""
        wanted = [name + suffix for suffix in _SIDECARS for name in names]
        return _preferred(self._named.get(f"/{name}") or self._named.get(folded(name)) for name in wanted)

    def captioned(self, clip: Path) -> Sample | Skipped:
        """One of its files or folders, by its sidecar alone."""
        if not clip.is_dir():
            return _with_sidecar(clip, self.sidecar(clip.name, clip.stem))
        return _with_sidecar(clip, _preferred([self.sidecar(clip.name), Folder(clip).sidecar(*_INSIDE)]))

    def _general(self) -> list[Path]:
        """A file named after one clip, such as a downloader's `clip.info.json`, is about that clip alone."""
        stems = {folded(file.stem) for file in self.media}
        named = {file for file in self.files if stems & {folded(file.stem), folded(Path(file.stem).stem)}}
        return [file for file in self.files if file not in named or file.suffix.lower() not in _SIDECARS]

    def tables(self) -> list[Path]:
        """Files of a kind that could hold the captions of many clips, and that are not named after one."""
        own = {folded(file.stem) for file in self.media}
        return [file for file in self._general() if file.suffix.lower() in _TABLES and folded(file.stem) not in own]

    def manifests(self) -> list[Path]:
        others = self._general()
        return [*filter(manifests.looks_like_manifest, others), *(manifests.paired_lists(others) or ())[:1]]

    def is_frames(self, captioned: bool) -> bool:
        """Numbered pictures with no captions of their own, which have one for them all or are named alike."""
        if not self.media or any(f.suffix.lower() not in IMAGE_SUFFIXES for f in self.media):
            return False
        own = filter(None, (self.sidecar(file.name, file.stem) for file in self.media))
        if any(not (captioned and _is_marked(sidecar)) for sidecar in own):
            return False
        if len(self.media) > 1 and not all(re.search(r"\d", file.stem) for file in self.media):
            return False
        return captioned or (len(self.media) > 1 and len({re.sub(r"\d+", "0", f.name) for f in self.media}) == 1)


def _with_sidecar(path: Path, sidecar: Path | None) -> Sample | Skipped:
    try:
        if sidecar is None:
            name = path.absolute().name if path.is_dir() else path.stem
            kind = "this folder of frames" if path.is_dir() else "it"
            reason = f"{kind} has no caption; write one in {name}.txt beside it"
            return Uncaptioned.of(Sample(path, ""), reason, takes_sidecar=True)
        limits.check_bytes(sidecar, limits.LARGEST_CAPTION, "keep only the caption in it")
        text, model = read_text(sidecar), ""
        if sidecar.suffix.lower() == ".json":
            record = value if isinstance(value := json.loads(text), dict) else {}
            text, model = manifests.caption_in(record), manifests.labeller_in(record)
        return _captioned(Sample(path, text, labelled_by=model), sidecar.name)
    except json.JSONDecodeError as error:
        return Skipped(path, f"its caption file is not valid JSON ({error.msg}); correct it")
    except (UserError, OSError) as error:
        return Skipped(path, str(error))


def _from_sidecars(folder: Folder) -> Found:
    sidecars = {file: folder.sidecar(file.name, file.stem) for file in folder.media}
    clips = {sidecar: file for file, sidecar in sidecars.items() if sidecar and file.suffix.lower() in VIDEO_SUFFIXES}
    for file, sidecar in sidecars.items():
        if sidecar in clips and file.suffix.lower() not in VIDEO_SUFFIXES:
            clip = clips[sidecar].name
            yield Skipped(file, f"it is taken for a thumbnail of {clip}; to use it, caption it in {file.name}.txt")
        else:
            yield _with_sidecar(file, sidecar)
    known, used = {*MEDIA_SUFFIXES, *_SIDECARS}, {None, *sidecars.values()}
    for file in folder.files:
        if file.suffix.lower() not in known and folder.sidecar(file.stem) not in used:
            yield Skipped(file, f"'{file.suffix}' is no known kind of video or picture; convert it to .mp4 or .png")


class Walk:
    """A manifest speaks for its folder and all below it."""

    def __init__(self) -> None:
        self.seen: set[Path] = set()
        self.folders: list[Folder] = []  # that were read by their sidecars

    def below(self, folder: Folder) -> Iterator[Folder | Skipped]:
        self.seen.add(folder.path.resolve())
        for path in folder.folders:
            try:
                if path.resolve() not in self.seen:
                    yield Folder(path)
            except OSError as error:
                yield Skipped(path, f"the folder cannot be read ({error.strerror}); correct its permissions")

    def unlisted(self, folder: Folder, listed: set[Path], manifest: Path) -> Found:
        reason = f"it is not listed in {manifest.name}; add it there"
        if folder.path.resolve() not in listed:
            files = (file for file in folder.media if file.resolve() not in listed)
            yield from (Skipped(file, reason) for file in files)
        for inner in self.below(folder):
            yield from [inner] if isinstance(inner, Skipped) else self.unlisted(inner, listed, manifest)

    def found(self, folder: Folder, caption: Path | None) -> Found:
        """`caption` is the sidecar of the folder itself."""
        if len(lists := folder.manifests()) > 1:
            names = ", ".join(path.name for path in lists)
            raise UserError(f"'{folder.path}' holds the manifests {names}; give the one to use")
        yield from self.with_manifest(folder, caption, lists[0]) if lists else self.without_manifest(folder, caption)

    def with_manifest(self, folder: Folder, caption: Path | None, manifest: Path) -> Found:
        yield from (items := self.rows(manifest))
        yield from self.unlisted(folder, {Path(os.path.realpath(item.path)) for item in items}, manifest)

    def rows(self, manifest: Path) -> list[Sample | Skipped]:
        return [item for _, item in rows_of(manifest)]

    def without_manifest(self, folder: Folder, caption: Path | None) -> Found:
        self.folders.append(folder)
        caption = _preferred([caption, folder.sidecar(*_INSIDE)])
        if folder.is_frames(caption is not None):
            yield _with_sidecar(folder.path, caption)
        else:
            yield from _from_sidecars(folder)
        for inner in self.below(folder):
            try:
                yield from [inner] if isinstance(inner, Skipped) else self.found(inner, folder.sidecar(inner.path.name))
            except UserError as error:
                yield Skipped(inner.path, str(error))


def _beside(path: Path, *names: str) -> Path | None:
    try:
        return Folder(path.absolute().parent).sidecar(*names)
    except PermissionError:
        return None


def _from_folder(path: Path, walk: Walk) -> list[Sample | Skipped]:
    try:
        folder = Folder(path)
    except OSError as error:
        raise UserError(f"'{path}' cannot be read ({error.strerror}); correct its permissions") from error
    return list(walk.found(folder, _beside(path, path.absolute().name)))


def walked(path: Path, walk: Walk) -> list[Sample | Skipped]:
    if not path.exists():
        raise UserError(f"'{path}' does not exist; give a folder of clips or a manifest")
    if path.is_dir():
        return _from_folder(path, walk)
    if path.suffix.lower() in MEDIA_SUFFIXES:
        return [_with_sidecar(path, _beside(path, path.name, path.stem))]
    return walk.rows(path)


def listed(path: str | Path) -> Scan:
    """What a folder, a manifest or a single clip offers. No clip is opened."""
    found = walked(Path(path).expanduser(), walk := Walk())
    if any(isinstance(item, Skipped) and "has no caption" in item.reason for item in found):
        stems = {stem for item in found if item.path.name for stem in (item.path, item.path.with_suffix(""))}
        tables = (file for folder in walk.folders for file in folder.files if file.suffix.lower() in _TABLES)
        found += [Skipped(table, UNREAD) for table in tables if table.with_suffix("") not in stems]
    return Scan([item for item in found if isinstance(item, Sample)], [s for s in found if isinstance(s, Skipped)])


def files_under(folder: Path) -> Iterator[Path]:
    """Every file but clutter. A linked folder is entered once."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = [n for n in sorted(folders) if not is_clutter(Path(n)) and Path(parent, n).resolve() not in seen]
        yield from (Path(parent, name) for name in names if not is_clutter(Path(name)))
