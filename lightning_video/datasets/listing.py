"""Finding clips and their captions, from names and text alone: sidecar files, frame folders and manifests."""

import functools
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_video.core.errors import UserError, about
from lightning_video.datasets import manifests, own_output
from lightning_video.datasets.columns import MARKS, caption_in, fields_of, plain, tidy
from lightning_video.datasets.found_tables import check_agreement, gives_marks, is_notes
from lightning_video.datasets.json_files import parsed, read_json
from lightning_video.datasets.locating import MEDIA_SUFFIXES, Locator, folded, is_media
from lightning_video.datasets.mask_files import Masks
from lightning_video.datasets.samples import (
    Found,
    Rows,
    Sample,
    Scan,
    Skipped,
    Uncaptioned,
    Withheld,
    places,
    real,
    resolved,
    rows_in,
    rows_of,
    under_row,
    under_table,
    with_caption,
    with_marks,
)
from lightning_video.datasets.tables import JSON_SUFFIXES, TABLE_SUFFIXES
from lightning_video.datasets.text_files import read_text, start_of
from lightning_video.media import limits
from lightning_video.media.video_in import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_clutter, natural_order

__all__ = ["UNREAD", "Folder", "Found", "Rows", "Sample", "Scan", "Skipped", "Uncaptioned", "Walk", "Withheld"]
__all__ += ["files_under", "listed", "real", "rows_of", "walked"]

_SIDECARS = (".txt", ".caption", ".txt.txt", ".json")  # Windows hides the first .txt from whoever adds a second
_INSIDE = ("caption", "prompt")  # a frame folder's caption may lie in it, under these names
_TABLES = (*TABLE_SUFFIXES, *JSON_SUFFIXES, ".xlsx", ".xls", ".ods", ".parquet")
UNREAD = "it is not read as a manifest; save it as .csv or .jsonl, with the columns path and caption"
_NOTES = "it is taken for notes, and is not applied to the clips; to use it, give it instead of its folder"

log = logging.getLogger(__name__)


def _is_model_labelled(sidecar: Path) -> bool:
    with suppress(OSError, ValueError):
        if sidecar.suffix.lower() == ".json" and isinstance(record := parsed(start_of(sidecar)), dict):
            return bool(manifests.labeller_in(record))
    return False


def _preferred(sidecars: Iterable[Path | None]) -> Path | None:
    """Pick the first sidecar, but prefer any other to one that a model wrote."""
    found = list(dict.fromkeys(filter(None, sidecars)))
    return min(found, key=_is_model_labelled) if len(found) > 1 else next(iter(found), None)


class Folder:
    """What one folder holds, without clutter and in natural order. Masks are not among its media.

    Args:
        training: Also leave out what this package has written.
    """

    def __init__(self, path: Path, training: bool = True) -> None:
        with os.scandir(path) as found:
            entries = {path / entry.name: entry.is_dir() for entry in found if not is_clutter(Path(entry.name))}
        kind, ours = own_output.written_in(path, {entry.name for entry in entries}) if training else ("", set())
        self.left_out = [Skipped(path, own_output.reason(kind))] if kind else []
        entries = {entry: is_folder for entry, is_folder in entries.items() if entry.name not in ours}
        order = sorted(sorted(entries), key=lambda entry: natural_order(Path(entry.name)))
        self.path, self.masks = path, Masks(entries)
        self.folders = [entry for entry in order if entries[entry] and entry not in self.masks.owners]
        self.files = [entry for entry in order if not entries[entry]]
        self.media = [f for f in self.files if f.suffix.lower() in MEDIA_SUFFIXES and f not in self.masks.owners]
        self._named: dict[str, Path] = {folded(file.name): file for file in self.files}
        self._named |= {f"/{file.name}": file for file in self.files}

    def sidecar(self, *names: str) -> Path | None:
        """Find the sidecar for any of `names`. An exact match wins over one in another case."""
        wanted = [name + suffix for suffix in _SIDECARS for name in names]
        return _preferred(self._named.get(f"/{name}") or self._named.get(folded(name)) for name in wanted)

    def captioned(self, clip: Path, training: bool = False) -> Sample | Skipped:
        """Make the sample of a file or subfolder from its sidecar alone."""
        if not clip.is_dir():
            return _with_sidecar(clip, self.sidecar(clip.name, clip.stem), training)
        return _with_sidecar(clip, _preferred([self.sidecar(clip.name), Folder(clip).sidecar(*_INSIDE)]), training)

    def captioned_by(self, suffix: str, training: bool) -> list[Sample | Skipped]:
        """Make the samples of its own files, from the sidecars with this suffix alone."""
        names = {file: file.stem + suffix for file in self.media}
        sidecars = {file: self._named.get(f"/{name}") or self._named.get(folded(name)) for file, name in names.items()}
        return [
            _with_sidecar(file, sidecar, training)
            if sidecar
            else Skipped(file, f"its caption is missing; write one in {names[file]} beside it")
            for file, sidecar in sidecars.items()
        ]

    def doubtful_masks(self) -> Iterator[Skipped]:
        """Explain the masks that may have been meant otherwise: those with a caption, and those without a clip."""
        for mask, clip in self.masks.owners.items():
            if clip not in self.masks.clips:
                yield Skipped(mask, f"it is named as a mask, and no clip beside it is named {clip}; rename it")
            elif self.sidecar(mask.name, mask.stem):
                yield Skipped(
                    mask, f"it is taken for the mask of {clip}, despite its caption; to train on it, rename it"
                )

    def _shared_files(self) -> list[Path]:
        """The files that are not about a single clip, unlike a sidecar or a downloader's `clip.info.json`."""
        stems = {folded(file.stem) for file in self.media}
        named = {file for file in self.files if stems & {folded(file.stem), folded(Path(file.stem).stem)}}
        return [file for file in self.files if file not in named or file.suffix.lower() not in _SIDECARS]

    def tables(self) -> list[Path]:
        """Files of a kind that could hold the captions of many clips, and that are not named after one."""
        stems = {folded(file.stem) for file in self.media}
        return [f for f in self._shared_files() if f.suffix.lower() in _TABLES and folded(f.stem) not in stems]

    def manifests(self) -> list[Path]:
        others = self._shared_files()
        stems = functools.cache(lambda: {file.stem for file in self.path.rglob("*.*") if is_media(file.name)})
        tables = [file for file in others if manifests.looks_like_manifest(file, stems)]
        tables = [file for file in tables if not manifests.has_only_marks(file)]
        return [*tables, *(manifests.paired_lists(others) or ())[:1]]

    def marks(self) -> list[Path]:
        """Tables of splits, cuts or crops that have no captions."""
        return list(filter(manifests.has_only_marks, self._shared_files()))

    def is_frames(self, captioned: bool) -> bool:
        """Whether this is a frame folder: numbered pictures without own captions, that share one or are named alike."""
        if not self.media or any(f.suffix.lower() not in IMAGE_SUFFIXES for f in self.media):
            return False
        own = filter(None, (self.sidecar(file.name, file.stem) for file in self.media))
        if any(not (captioned and _is_model_labelled(sidecar)) for sidecar in own):
            return False
        if len(self.media) > 1 and not all(re.search(r"\d", file.stem) for file in self.media):
            return False
        return captioned or (len(self.media) > 1 and len({re.sub(r"\d+", "0", f.name) for f in self.media}) == 1)


def _sidecar_marks(path: Path, sidecar: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the split and cut fields of each JSON sidecar that has any, even if another file holds the caption."""
    path = path.absolute()
    beside = (path.parent / f"{name}.json" for name in (path.name, path.name if path.is_dir() else path.stem))
    for file in dict.fromkeys([sidecar.absolute(), *beside]):
        is_json = file.suffix.lower() == ".json" and os.path.isfile(file)  # noqa: PTH113 (any name)
        if is_json and not MARKS.isdisjoint(map(plain, manifests.keys_in(start_of(file)))):
            yield file.name, {key: value for key, value in fields_of(read_json(file)).items() if key in MARKS}


def _with_sidecar(path: Path, sidecar: Path | None, training: bool) -> Sample | Skipped:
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
        sample = Sample(path, tidy(text), labelled_by=model)
        for name, fields in _sidecar_marks(path, sidecar):
            with about(name):
                marked = with_marks(sample, fields, name, training)
            if isinstance(marked, Skipped):
                return marked
            sample = marked
        return with_caption(sample, sidecar.name)
    except json.JSONDecodeError as error:
        return Skipped(path, f"its caption file is not valid JSON ({error.msg}); correct it")
    except (UserError, OSError) as error:
        return Skipped(path, str(error))


def _from_sidecars(folder: Folder, training: bool) -> Found:
    sidecars = {file: folder.sidecar(file.name, file.stem) for file in folder.media}
    clips = {sidecar: file for file, sidecar in sidecars.items() if sidecar and file.suffix.lower() in VIDEO_SUFFIXES}
    for file, sidecar in sidecars.items():
        if sidecar in clips and file.suffix.lower() not in VIDEO_SUFFIXES:
            clip = clips[sidecar].name
            yield Skipped(file, f"it is taken for a thumbnail of {clip}; to use it, caption it in {file.name}.txt")
        else:
            yield _with_sidecar(file, sidecar, training)
    known, used = {*MEDIA_SUFFIXES, *_SIDECARS}, {None, *sidecars.values()}
    for file in folder.files:
        if file.suffix.lower() not in known and folder.sidecar(file.stem) not in used:
            yield Skipped(file, f"'{file.suffix}' is no known kind of video or picture; convert it to .mp4 or .png")


class Walk:
    """Walks a folder tree for samples. A manifest applies to its folder and everything below it.

    Args:
        training: Leave out test rows, and what this package has written.
    """

    def __init__(self, training: bool = True) -> None:
        self.training = training
        self.seen: set[Path] = set()
        self.folders: list[Folder] = []  # the folders that were read by their sidecars
        self.applied: set[Path] = set()  # the tables of splits and cuts that were applied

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
        """Yield the samples in and below `folder`. `caption` is the sidecar of the folder itself."""
        locator, tables = Locator(folder.path), folder.manifests()
        sidecars = _SidecarWalk(self.training).samples(folder, caption) if tables else []
        own = {real(sample.path): sample.caption for sample in sidecars if not sample.labelled_by}
        read = functools.cache(functools.partial(rows_in, locator=locator))
        notes = [table for table in tables if sidecars and is_notes(table, read(table), own, locator)]
        if len(lists := [table for table in tables if table not in notes]) > 1:
            names = ", ".join(path.name for path in lists[:5]) + ", ..." * (len(lists) > 5)
            raise UserError(f"'{folder.path}' holds the manifests {names}; give the one to use")
        if lists:
            check_agreement(lists[0], rows := resolved(lists[0], read(lists[0]), self.training), own)
            items = self.with_manifest(folder, caption, lists[0], rows)
        else:
            items = self.without_manifest(folder, caption)
        for table in self.marks(folder):
            if gives_marks(table, marks := read(table, marks=True), locator):
                self.applied.add(table)
                items = under_table(items, table, marks, self.training)
            else:
                notes.append(table)
        yield from [*(Skipped(table, _NOTES) for table in notes), *items]  # eager, so a refused folder yields nothing

    def marks(self, folder: Folder) -> list[Path]:
        return folder.marks()

    def with_manifest(self, folder: Folder, caption: Path | None, manifest: Path, rows: Rows) -> Found:
        yield from (item for _, item in rows)
        yield from self.unlisted(folder, {real(item.path) for _, item in rows}, manifest)

    def rows(self, manifest: Path) -> list[Sample | Skipped]:
        if not manifests.has_only_marks(manifest):
            return [item for _, item in rows_of(manifest, self.training)]
        folder_at = functools.cache(functools.partial(_opened, training=False))
        return [
            place
            if isinstance(place, Skipped)
            else under_row(folder_at(place.parent).captioned(place, self.training), row, self.training)
            for row, place in places(manifest, rows_in(manifest, Locator(manifest.parent), marks=True))
        ]

    def without_manifest(self, folder: Folder, caption: Path | None) -> Found:
        self.folders.append(folder)
        caption = _preferred([caption, folder.sidecar(*_INSIDE)])
        if folder.is_frames(caption is not None):
            yield _with_sidecar(folder.path, caption, self.training)
        else:
            yield from _from_sidecars(folder, self.training)
        yield from folder.doubtful_masks()
        for inner in self.below(folder):
            try:
                yield from [inner] if isinstance(inner, Skipped) else self.found(inner, folder.sidecar(inner.path.name))
            except UserError as error:
                yield Skipped(inner.path, str(error))


class _SidecarWalk(Walk):
    """A walk that ignores manifests."""

    def found(self, folder: Folder, caption: Path | None) -> Found:
        return self.without_manifest(folder, caption)

    def samples(self, folder: Folder, caption: Path | None) -> list[Sample]:
        items = (item.sample if isinstance(item, Withheld) else item for item in self.found(folder, caption))
        return [item for item in items if isinstance(item, Sample) and item.caption]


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
        return [_with_sidecar(path, _beside(path, path.name, path.stem), walk.training)]
    return walk.rows(path)


def _with_masks(found: list[Sample | Skipped], known: list[Folder]) -> Found:
    """Give each sample the mask beside it, and leave out the masks that a manifest lists as clips."""
    of_folder = {folder.path: folder.masks for folder in known}
    masks_in = functools.cache(lambda path: of_folder.get(path) or Masks.inside(path))
    for item in found:
        try:
            if isinstance(item, Sample):
                if item.path in (masks := masks_in(item.path.parent)).owners:
                    raise UserError("it is taken for a mask; to train on it, rename it")
                if item.path.is_dir() and masks_in(item.path).owners:
                    raise UserError(f"it has masks among its frames; move them to a folder {item.path.name}_mask")
                item = item._replace(mask=masks.of(item.path))
            yield item
        except UserError as error:
            yield Skipped(item.path, str(error))


def listed(path: str | Path, training: bool = True, caption_suffix: str | None = None) -> Scan:
    """List the samples of a folder, a manifest or a single clip, without opening any clip.

    Args:
        training: Leave out test rows, masks, and what this package has written.
        caption_suffix: Read only the folder's own files, each with its caption in the file with this suffix.
    """
    path, walk = Path(path).expanduser(), Walk(training)
    if caption_suffix is None:
        found = walked(path, walk)
    elif path.is_dir():
        found = [*(folder := _opened(path, training)).captioned_by(caption_suffix, training), *folder.doubtful_masks()]
    else:
        raise UserError(f"'{path}' is no folder; give a folder of clips, or remove caption_suffix")
    if training:
        found = list(_with_masks(found, walk.folders))
    if any(isinstance(item, Skipped) and "has no caption" in item.reason for item in found):
        stems = {stem for item in found if item.path.name for stem in (item.path, item.path.with_suffix(""))}
        tables = (file for folder in walk.folders for file in folder.files if file.suffix.lower() in _TABLES)
        used = walk.applied if any(isinstance(item, Sample) for item in found) else ()
        found += [Skipped(t, UNREAD) for t in tables if t.with_suffix("") not in stems and t not in used]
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
