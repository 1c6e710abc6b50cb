"""Finding clips and their captions, from names and text alone: sidecar files, frame folders and manifests."""

import functools
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from lightning_video.core import limits
from lightning_video.core.errors import UserError, about
from lightning_video.core.video_in import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_clutter, natural_order
from lightning_video.data import manifests, own_output
from lightning_video.data.columns import (
    SPLIT,
    Split,
    caption_column,
    caption_in,
    fields_of,
    is_missing,
    split_in,
    tidy,
    whole,
)
from lightning_video.data.json_files import parsed
from lightning_video.data.locating import MEDIA_SUFFIXES, Locator, folded, is_media
from lightning_video.data.manifests import Row
from lightning_video.data.tables import JSON_SUFFIXES, TABLE_SUFFIXES
from lightning_video.data.text_files import read_text, start_of

_SIDECARS = (".txt", ".caption", ".txt.txt", ".json")  # Windows hides the first .txt from whoever adds a second
_INSIDE = ("caption", "prompt")  # a frame folder's caption may lie in it, under these names
_TABLES = (*TABLE_SUFFIXES, *JSON_SUFFIXES, ".xlsx", ".xls", ".ods", ".parquet")
UNREAD = "it is not read as a manifest; save it as .csv or .jsonl, with the columns path and caption"
_NOTES = "it is taken for notes, since the clips have caption files; to use it, give it instead of its folder"

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    path: Path
    caption: str
    cut: tuple[int, ...] | None = None  # frames [first, end)
    crop: tuple[int, ...] | None = None  # x0, x1, y0, y1
    labelled_by: str = ""  # the model that wrote the caption, if it is marked as model-labelled
    split: Split | None = None  # the side that its manifest puts it on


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
Rows = list[tuple[Row, Sample | Skipped]]


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _captioned(sample: Sample, where: str) -> Sample | Skipped:
    if not sample.caption.strip():
        return Uncaptioned.of(sample, f"its caption is empty; write one in {where}")
    return sample._replace(caption=tidy(sample.caption))


def _ranges(values: Any, key: str, layout: str) -> tuple[int, ...] | None:
    if is_missing(values) or values == "[]":
        return None
    parts = re.findall(r"[^\s,;\[\]()]+", values) if isinstance(values, str) else values
    numbers = [-1 if (n := whole(part)) is None else n for part in parts] if isinstance(parts, list) else []
    if len(numbers) != layout.count(",") + 1 or not all(map(lambda a, b: 0 <= a < b, numbers[::2], numbers[1::2])):
        raise UserError(f"its {key} is {values}; write [{layout}] as rising whole numbers")
    return tuple(numbers)


def _cut(fields: dict[str, Any]) -> tuple[int, ...] | None:
    """With no end, or -1, it runs to the end of the clip."""
    cut = _ranges(fields.get("cut"), "cut", "first, end")
    start, end = (
        next((fields[name] for name in names if name in fields and not is_missing(fields[name])), None)
        for names in (manifests.STARTS, manifests.ENDS)
    )
    bounds = [start or 0, limits.MOST_FRAMES if end is None or whole(end) == -1 else end]
    if list(map(whole, bounds)) == [0, limits.MOST_FRAMES]:
        return cut
    span = _ranges(bounds, "[start_frame, end_frame]", "first, end")
    if cut not in (None, span):
        raise UserError(f"its cut is {fields['cut']}, but its start_frame and end_frame are {bounds}; remove either")
    return span


def _from_row(row: Row, manifest: Path, locator: Locator, training: bool) -> Sample | Skipped:
    if row.fault:
        return Skipped(manifest, row.fault)
    path, fields = locator.written(row.name), fields_of(row.record)
    with about(row.where):
        split = split_in(fields)
    try:
        if (found := locator.find(row.name)) is None:
            raise UserError(f"the file was not found; correct the path in {row.where}")
        path = found
        if split == "test" and training:
            raise UserError(f"its split is test in {row.where}, so it is left out of training and validation")
        crop = _ranges(fields.get("crop"), "crop", "x0, x1, y0, y1")
        sample = Sample(path, row.caption, _cut(fields), crop, row.labelled_by, None if split == "test" else split)
        return _captioned(sample, row.where)
    except UserError as error:
        return Skipped(path, str(error))


def rows_of(manifest: Path, training: bool = False) -> Rows:
    """Each row, with what it gives."""
    try:
        rows, locator = manifests.read_rows(manifest, Locator(manifest.parent)), Locator(manifest.parent)
    except OSError as error:
        raise UserError(f"{manifest} cannot be read ({error.strerror}); correct its permissions") from error
    forks = ("._", ".DS_Store")  # which a script on a Mac lists; any other name is meant
    meant = (row for row in rows if not locator.written(row.name or "-").name.startswith(forks))
    return [(row, _from_row(row, manifest, locator, training)) for row in meant]


def _is_marked(sidecar: Path) -> bool:
    with suppress(OSError, ValueError):
        if sidecar.suffix.lower() == ".json" and isinstance(record := parsed(start_of(sidecar)), dict):
            return bool(manifests.labeller_in(record))
    return False


def _preferred(sidecars: Iterable[Path | None]) -> Path | None:
    """The first, but one that a model wrote comes last."""
    found = list(dict.fromkeys(filter(None, sidecars)))
    return min(found, key=_is_marked) if len(found) > 1 else next(iter(found), None)


class Folder:
    """What one folder holds, without clutter and in natural order.

    Args:
        training: Also without what this package has written.
    """

    def __init__(self, path: Path, training: bool = True) -> None:
        with os.scandir(path) as found:
            entries = {path / entry.name: entry.is_dir() for entry in found if not is_clutter(Path(entry.name))}
        kind, ours = own_output.written_in(path, {entry.name for entry in entries}) if training else ("", set())
        self.left_out = [Skipped(path, own_output.reason(kind))] if kind else []
        entries = {entry: is_folder for entry, is_folder in entries.items() if entry.name not in ours}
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
        stems = functools.cache(lambda: {file.stem for file in self.path.rglob("*.*") if is_media(file.name)})
        tables = [file for file in others if manifests.looks_like_manifest(file, stems)]
        return [*tables, *(manifests.paired_lists(others) or ())[:1]]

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
            record = value if isinstance(value := parsed(text), dict) else {}
            text, model = caption_in(fields_of(record)), manifests.labeller_in(record)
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
    """A manifest speaks for its folder and all below it.

    Args:
        training: Leave out test rows, and what this package has written.
    """

    def __init__(self, training: bool = True) -> None:
        self.training = training
        self.seen: set[Path] = set()
        self.folders: list[Folder] = []  # that were read by their sidecars

    def below(self, folder: Folder) -> Iterator[Folder | Skipped]:
        self.seen.add(folder.path.resolve())
        yield from folder.left_out
        for path in folder.folders:
            try:
                if self.training and own_output.is_generated(path):
                    yield Skipped(path, own_output.reason("generate"))
                elif path.resolve() not in self.seen:
                    yield Folder(path, self.training)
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
        tables = folder.manifests()
        own = _SidecarWalk(self.training).captions(folder, caption) if tables else {}
        rows = functools.cache(functools.partial(rows_of, training=self.training))
        notes = [table for table in tables if own and _is_notes(table, rows(table), own)]
        if len(lists := [table for table in tables if table not in notes]) > 1:
            names = ", ".join(path.name for path in lists[:5]) + ", ..." * (len(lists) > 5)
            raise UserError(f"'{folder.path}' holds the manifests {names}; give the one to use")
        if lists and own:
            _check_agreement(lists[0], rows(lists[0]), own)
        yield from (Skipped(table, _NOTES) for table in notes)
        if lists:
            yield from self.with_manifest(folder, caption, lists[0], rows(lists[0]))
        else:
            yield from self.without_manifest(folder, caption)

    def with_manifest(self, folder: Folder, caption: Path | None, manifest: Path, rows: Rows) -> Found:
        yield from (item for _, item in rows)
        yield from self.unlisted(folder, {real(item.path) for _, item in rows}, manifest)

    def rows(self, manifest: Path) -> list[Sample | Skipped]:
        return [item for _, item in rows_of(manifest, self.training)]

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


class _SidecarWalk(Walk):
    """As if there were no manifests."""

    def found(self, folder: Folder, caption: Path | None) -> Found:
        return self.without_manifest(folder, caption)

    def captions(self, folder: Folder, caption: Path | None) -> dict[Path, str]:
        """Those that no model wrote."""
        samples = (item for item in self.found(folder, caption) if isinstance(item, Sample))
        return {real(sample.path): sample.caption for sample in samples if not sample.labelled_by}


def _only_describes(rows: Rows) -> bool:
    """Its words are called a description, and no other column says how to train on the clips."""
    fields = next((fields_of(row.record) for row, _ in rows if not row.fault), {})
    for_training = fields.keys() & {"cut", "crop", SPLIT, *manifests.STARTS, *manifests.ENDS}
    return "description" in (caption_column(fields) or "") and not for_training


def _is_notes(table: Path, rows: Rows, own: dict[Path, str]) -> bool:
    """Whether a table that was found, not given, has nothing to add to the sidecars' captions `own`."""
    clips = {real(item.path) for _, item in rows if isinstance(item, Sample)}
    names_none = not any(not row.fault and os.path.lexists(item.path) for row, item in rows)
    return not manifests.has_usual_name(table) and (names_none or (clips <= own.keys() and _only_describes(rows)))


def _check_agreement(manifest: Path, rows: Rows, own: dict[Path, str]) -> None:
    """A table that was found, not given, replaces the sidecars' captions only if it is plainly a manifest."""
    samples = [item for _, item in rows if isinstance(item, Sample)]
    agreed = {real(s.path) for s in samples if s.cut or own.get(real(s.path)) == s.caption}
    listed, vague = {real(sample.path) for sample in samples}, _only_describes(rows)
    is_named = manifests.has_usual_name(manifest)
    if not (lost := [clip for clip in own if clip not in agreed and (clip in listed or (vague and not is_named))]):
        return
    if vague or not is_named:
        raise UserError(
            f"{manifest} and the caption files beside the clips disagree, as for {lost[0].name}; to use the table, "
            "give it instead of its folder, and to use those files, move it away"
        )
    log.warning("%s replaces the caption files of %d clips, such as %s.", manifest, len(lost), lost[0].name)


def _beside(path: Path, *names: str) -> Path | None:
    try:
        return Folder(path.absolute().parent, training=False).sidecar(*names)
    except PermissionError:
        return None


def _opened(path: Path, training: bool) -> Folder:
    try:
        return Folder(path, training)
    except OSError as error:
        raise UserError(f"'{path}' cannot be read ({error.strerror}); correct its permissions") from error


def walked(path: Path, walk: Walk) -> list[Sample | Skipped]:
    if not path.exists():
        raise UserError(f"'{path}' does not exist; give a folder of clips or a manifest")
    if path.is_dir():
        return list(walk.found(_opened(path, walk.training), _beside(path, path.absolute().name)))
    if path.suffix.lower() in MEDIA_SUFFIXES:
        return [_with_sidecar(path, _beside(path, path.name, path.stem))]
    return walk.rows(path)


def listed(path: str | Path, training: bool = True) -> Scan:
    """What a folder, a manifest or a single clip offers. No clip is opened.

    Args:
        training: Leave out test rows, and what this package has written.
    """
    found = walked(Path(path).expanduser(), walk := Walk(training))
    if any(isinstance(item, Skipped) and "has no caption" in item.reason for item in found):
        stems = {stem for item in found if item.path.name for stem in (item.path, item.path.with_suffix(""))}
        tables = (file for folder in walk.folders for file in folder.files if file.suffix.lower() in _TABLES)
        found += [Skipped(table, UNREAD) for table in tables if table.with_suffix("") not in stems]
    return Scan([item for item in found if isinstance(item, Sample)], [s for s in found if isinstance(s, Skipped)])


def files_under(path: Path) -> Iterator[Path]:
    """Every file but clutter and what this package has written. A linked folder is entered once."""
    walk, folders = Walk(), [_opened(path, training=True)]
    for folder in folders:
        yield from folder.files
        for inner in walk.below(folder):
            if isinstance(inner, Skipped):
                log.warning("Skipped %s: %s", *inner)
            else:
                walk.seen.add(inner.path.resolve())
                folders.append(inner)
