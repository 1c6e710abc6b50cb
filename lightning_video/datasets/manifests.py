"""The rows of a manifest: CSV or TSV, JSON, JSON Lines, or a list of paths beside a list of prompts."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lightning_video.core.errors import UserError
from lightning_video.datasets.columns import CAPTIONS, MARKS, caption_in, fields_of, plain
from lightning_video.datasets.json_files import parsed
from lightning_video.datasets.locating import Locator, folded, is_media
from lightning_video.datasets.tables import JSON_SUFFIXES, TABLE_SUFFIXES, TableSpec, layout_of, read_table
from lightning_video.datasets.text_files import read_lines, start_of

# Column names without case, spaces or punctuation, the likeliest first.
_KINDS = ("video", "clip", "media", "", "file", "image", "img", "frames", "relative")
_PATHS = [kind + end for kind in _KINDS for end in ("path", "filepath", "file", "filename", "", "s") if kind + end]
_IDS = ("videoname", "clipname", "name", "videoid", "id")
_PATHS = [*(name for name in _PATHS if name not in ("s", "frames")), *_IDS]
_PATH_LISTS = ("videos", "video", "clips", "paths", "videopaths", "files", "images")
_NAMES = r"(meta(data)?|manifest|caption|prompt|annotation|label|train(ing)?|data(set)?|index|list|video|clip|image)s?"
_MARKS_NAMES = r"(split|cut|trim|segment)s?"
MODEL_LABELLED = "model-labelled"  # under "labels", it marks a caption that a model wrote


class Row(NamedTuple):
    where: str  # such as "line 3 of clips.csv"
    name: str = ""
    caption: str = ""
    fault: str = ""
    labelled_by: str = ""
    record: Mapping[str, Any] = {}  # every column, as it is written


def _names_columns(names: Any) -> bool:
    found = set(map(plain, names))
    return not found.isdisjoint(_PATHS) and not found.isdisjoint(CAPTIONS)


def worded_column(record: Mapping[str, Any]) -> str | None:
    """The first caption column that holds any letters, even in a form that `caption_in` does not read."""
    columns = (key for key, value in record.items() if plain(key) in CAPTIONS and isinstance(value, str | list))
    return next((key for key in columns if re.search(r"[^\W\d_]", str(record[key]))), None)


def labeller_in(record: Mapping[str, Any]) -> str:
    """The name of the model that wrote the caption, or "" if the caption is not marked as model-labelled."""
    return str(record.get("labelled_by") or "a model") if record.get("labels") == MODEL_LABELLED else ""


def _name(fields: Mapping[str, Any]) -> str:
    values = (fields[key] for key in _PATHS if key in fields)
    names = [str(value) for value in values if isinstance(value, str | int) and str(value).strip()]
    return next(filter(is_media, names), names[0] if names else "")


def _row(record: Any, where: str) -> Row:
    if not (name := _name(fields := fields_of(record))):
        return Row(where, fault=f'{where} has no "path"; add one')
    return Row(where, name, caption_in(fields), "", labeller_in(record), record)


def moved(row: Row, path: str) -> dict[str, Any]:
    """The row's columns with its file's path replaced by `path`, for writing to another manifest."""
    named = [key for key, value in row.record.items() if plain(key) in _PATHS and str(value) == row.name]
    record = {"path": path} | {key: v for key, v in row.record.items() if key not in named or plain(key) in _IDS}
    return record if _name(fields_of(record)) == path else {**row.record, **dict.fromkeys(named, path)}


def with_columns(record: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Add the columns `new`. A value that one of them replaces is kept as `original_<column>`."""
    taken = [key for key in record if plain(key) in map(plain, new)]
    kept = {f"original_{key}": record[key] for key in taken if record[key] and str(record[key]).strip()}
    return {key: value for key, value in record.items() if key not in taken} | kept | dict(new)


def _headerless(cells: list[str]) -> list[str] | None:
    """Guess the columns of a table without a header: a path and a caption, in either order."""
    if is_media(cells[0]) and re.search(r"[^\W\d_]", "".join(cells[1:])):
        return ["path", "caption"]
    is_reversed = len(cells) == 2 and is_media(cells[1]) and re.search(r"[^\W\d_] ", cells[0].strip())
    return ["caption", "path"] if is_reversed else None


def _entries(value: Any) -> list[Any]:
    """The entries of a list, of an object that holds one, or of an object keyed by file. Otherwise there are none."""
    if isinstance(value, dict):
        lists = [entry for entry in value.values() if isinstance(entry, list) and entry and isinstance(entry[0], dict)]
        if any(map(is_media, value)):
            value = [(v if isinstance(v, dict) else {"caption": v}) | {"video_path": k} for k, v in value.items()]
        else:
            value = lists[0] if len(lists) == 1 and not _names_columns(value) else [value]
    return value if isinstance(value, list) and any(isinstance(e, dict) and _names_columns(e) for e in value) else []


_SPEC = TableSpec(
    wanted="name two columns path and caption",
    is_header=lambda cells: _names_columns(cells) and not any(map(is_media, re.split(r"[\t,;|]", ",".join(cells)))),
    columns_of=_headerless,
    known={*_PATHS, *CAPTIONS, *MARKS, "crop"} - set(_IDS),
    prose=CAPTIONS,
)


def _names_marks(names: Any) -> bool:
    found = set(map(plain, names))
    return not found.isdisjoint(_PATHS) and not found.isdisjoint({*MARKS, "crop"}) and found.isdisjoint(CAPTIONS)


_MARKS_SPEC = TableSpec(_SPEC.wanted, _names_marks, known=_SPEC.known, entries=lambda v: v if type(v) is list else None)


def keys_in(start: str) -> list[str]:
    """Find the keys in JSON text that may be truncated or damaged."""
    return re.findall(r"""["']([^"'\n]{1,300})["']\s*:""", start)


def has_only_marks(path: Path) -> bool:
    """Whether it is a table that gives clips their splits, cuts or crops, and no captions."""
    if (suffix := path.suffix.lower()) in TABLE_SUFFIXES:
        captions, marks = (layout_of(start_of(path), shape) for shape in (_SPEC, _MARKS_SPEC))
        return marks is not None and not (captions and captions.has_header)
    if suffix not in JSON_SUFFIXES:
        return False
    return _names_marks(keys_in(start := start_of(path))) and (suffix != ".json" or start.lstrip().startswith("["))


def _table(path: Path, locator: Locator, marks: bool) -> Iterator[Row]:
    def subject(record: dict[str, str]) -> str:
        name = _name(fields_of(record))
        return name if is_media(name) and locator.find(name) else ""

    def entries(value: Any) -> list[Any] | None:
        if not (found := _entries(value)):
            raise UserError(f'{path} is not a manifest; write a list of {{"path": ..., "caption": ...}}')
        return None if found[0] is value else found

    shape = _MARKS_SPEC if marks else _SPEC._replace(entries=entries)
    for place, value, fault in read_table(path, shape._replace(subject=subject)):
        where = f"{place} of {path.name}"
        yield Row(where, fault=f"{where} {fault}") if fault else _row(value, where)


def paired_lists(files: list[Path]) -> tuple[Path, Path] | None:
    """Among one folder's files, a list of paths and its list of prompts."""
    texts = {plain(file.stem): file for file in files if file.suffix.lower() == ".txt"}
    paths, prompts = (next((texts[n] for n in names if n in texts), None) for names in (_PATH_LISTS, CAPTIONS))
    return (paths, prompts) if paths and prompts and is_media(start_of(paths).strip().partition("\n")[0]) else None


def _pairs(paths: Path, prompts: Path) -> Iterator[Row]:
    """Pair paths with prompts by line. Blank lines are skipped, unless they stand for missing prompts."""
    names, captions = (dict(lines) for lines in [read_lines(paths), read_lines(prompts)])
    if len(names) == len(captions):
        captions = dict(zip(names, captions.values(), strict=True))
    elif not captions.keys() <= names.keys() or max(names) not in captions:
        raise UserError(
            f"{paths} has {len(names)} paths, but {prompts.name} has {len(captions)} prompts; write one on each line"
        )
    for number, name in names.items():
        caption = captions.get(number, "")
        yield Row(f"line {number} of {paths.name} and {prompts.name}", name, caption, record={"caption": caption})


def has_usual_name(path: Path, marks: bool = False) -> bool:
    """Whether its whole name says that it is a manifest, or with `marks` a table of splits or cuts."""
    return bool(re.fullmatch(f"{_NAMES}|{_MARKS_NAMES}" if marks else _NAMES, plain(path.stem)))


def is_declared(path: Path) -> bool:
    """Whether both its name and a header say that it holds captions. The names of paired lists are their header."""
    if (suffix := path.suffix.lower()) in TABLE_SUFFIXES:
        return has_usual_name(path) and (layout := layout_of(start_of(path), _SPEC)) is not None and layout.has_header
    return suffix == ".txt" or (has_usual_name(path) and any(plain(k) in CAPTIONS for k in keys_in(start_of(path))))


def _names_a_file(entry: Any, stems: Callable[[], set[str]]) -> bool:
    """Whether the entry names a clip. An id or a name is not enough, since a playlist's JSON has those too."""
    if not (name := _name(fields := fields_of(entry))):
        return False
    return any(key in _PATHS for key in fields.keys() - {"name", "id"}) or is_media(name) or name in stems()


def _is_sidecar(path: Path, value: Any, entries: list[Any]) -> bool:
    """Whether the JSON is a single object, or is named after the only clip that it names, which may be gone."""
    if path.suffix.lower() != ".json":
        return False
    names = {folded(re.split(r"[\\/]", _name(fields_of(entry)))[-1]) for entry in entries}
    is_alone = entries[0] is value and not re.fullmatch(_NAMES, path.stem.lower())
    return is_alone or all(folded(path.stem) in (name, name.rpartition(".")[0]) for name in names)


def looks_like_manifest(path: Path, stems: Callable[[], set[str]]) -> bool:
    """Judge by the file's start, so that a manifest with a later mistake is reported rather than ignored.

    `stems` returns the stems of the clips in its folder and below.
    """
    if path.suffix.lower() in TABLE_SUFFIXES:
        return layout_of(start_of(path), _SPEC) is not None
    if path.suffix.lower() not in JSON_SUFFIXES:
        return False
    try:
        entries = _entries(value := parsed(start := start_of(path)))
    except ValueError:
        keys = keys_in(start)
        named = [key for key in map(plain, keys) if key in _PATHS and key not in ("name", "id")]
        if (
            len(named) == 1
            and path.suffix.lower() == ".json"
            and "[" not in start
            and not re.fullmatch(_NAMES, path.stem)
        ):
            return False  # a damaged sidecar
        by_name = bool(re.match(r'\s*\{\s*"', start) and keys and is_media(keys[0]))
        return by_name or (bool(named) and _names_columns(keys))
    return bool(entries) and not _is_sidecar(path, value, entries) and any(_names_a_file(e, stems) for e in entries)


def read_rows(path: Path, locator: Locator, marks: bool = False) -> list[Row]:
    """`path` may be either of two paired lists. With `marks`, it is a table that has no captions."""
    pair = paired_lists(sorted(path.parent.iterdir())) if path.suffix.lower() == ".txt" else None
    if pair is not None and path.name in (pair[0].name, pair[1].name):
        return list(_pairs(*pair))
    if path.suffix.lower() not in (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".txt"):
        raise UserError(f"'{path}' is no folder, clip or manifest; give a folder, or save a table as .csv or .jsonl")
    return list(_table(path, locator, marks))
