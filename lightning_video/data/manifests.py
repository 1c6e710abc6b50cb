"""The rows of a manifest: CSV or TSV, JSON, JSON Lines, or a list of paths beside a list of prompts."""

import ast
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from lightning_video.core import limits
from lightning_video.core.errors import UserError
from lightning_video.core.video_in import IMAGE_SUFFIXES, PHONE_PHOTOS, VIDEO_SUFFIXES
from lightning_video.data.text_files import encoding_of, lines_of, read_text

MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES | PHONE_PHOTOS
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# Column names without case, spaces or punctuation, the likeliest first.
_KINDS = ("video", "clip", "media", "", "file", "image", "img", "frames", "relative")
_PATHS = [kind + end for kind in _KINDS for end in ("path", "filepath", "file", "filename", "", "s") if kind + end]
_IDS = ("videoname", "clipname", "name", "videoid", "id")
_PATHS = [*(name for name in _PATHS if name not in ("s", "frames")), *_IDS]
_TEXTS = ("caption", "prompt", "cap", "text", "description")
_CAPTIONS = [kind + text + end for kind in ("", "video", "clip", "text") for text in _TEXTS for end in ("", "s")]
_PATH_LISTS = ("videos", "video", "clips", "paths", "videopaths", "files", "images")
_SEPARATORS = ("\t", ",", ";", "|")
_TITLE_ROWS = 20  # that may stand above a header
_SNIFFED = 2**20
MODEL_LABELLED = "model-labelled"  # under "labels", it marks a caption that a model wrote


class Row(NamedTuple):
    where: str  # such as "line 3 of clips.csv"
    name: str = ""
    caption: str = ""
    cut: Any = None
    crop: Any = None
    fault: str = ""
    labelled_by: str = ""
    record: Mapping[str, Any] = {}  # every column, as it is written


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def is_media(name: str) -> bool:
    return PurePath(name.strip().strip("\"'")).suffix.lower() in MEDIA_SUFFIXES


def _names_columns(names: Any) -> bool:
    plain = set(map(_plain, names))
    return not plain.isdisjoint(_PATHS) and not plain.isdisjoint(_CAPTIONS)


def caption_in(record: Mapping[str, Any]) -> str:
    """Of a list of captions, the first."""
    fields = {_plain(key): value for key, value in record.items()}
    value = next((fields[key] for key in _CAPTIONS if key in fields), None)
    if isinstance(value, str) and re.fullmatch(
        r"""\[['"].*['"]\]""", value.strip(), re.DOTALL
    ):  # as pandas writes a list
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value.strip())
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, str) else ""


def worded_column(record: Mapping[str, Any]) -> str | None:
    """A caption column that holds words in any form, whether or not `caption_in` reads them."""
    columns = (key for key, value in record.items() if _plain(key) in _CAPTIONS and isinstance(value, str | list))
    return next((key for key in columns if re.search(r"[^\W\d_]", str(record[key]))), None)


def labeller_in(record: Mapping[str, Any]) -> str:
    """The model that wrote the caption. It is empty for a caption that has no mark."""
    return str(record.get("labelled_by") or "a model") if record.get("labels") == MODEL_LABELLED else ""


def _row(record: Any, where: str) -> Row:
    fields = {_plain(key): value for key, value in record.items()} if isinstance(record, dict) else {}
    names = [str(fields[key]) for key in _PATHS if isinstance(fields.get(key), str | int) and str(fields[key]).strip()]
    if not names:
        return Row(where, fault=f'{where} has no "path"; add one')
    name = next(filter(is_media, names), names[0])
    return Row(where, name, caption_in(record), fields.get("cut"), fields.get("crop"), "", labeller_in(record), record)


def moved(row: Row, path: str) -> dict[str, Any]:
    """The row's columns, for a manifest from which its file is at `path`."""
    named = [key for key, value in row.record.items() if _plain(key) in _PATHS and str(value) == row.name]
    record = {"path": path} | {key: v for key, v in row.record.items() if key not in named or _plain(key) in _IDS}
    return record if _row(record, "").name == path else {**row.record, **dict.fromkeys(named, path)}


def with_columns(record: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """A value that one of them would replace is kept as `original_<column>`."""
    taken = [key for key in record if _plain(key) in map(_plain, new)]
    kept = {f"original_{key}": record[key] for key in taken if record[key] and str(record[key]).strip()}
    return {key: value for key, value in record.items() if key not in taken} | kept | dict(new)


def _cells(line: str, separator: str) -> list[str]:
    """Quotes that do not enclose whole cells are part of the text."""
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True), [])
    except csv.Error:
        return [re.sub(r'^\s*"([^"]*)"\s*$', r"\1", cell) for cell in line.split(separator)]


class _Layout(NamedTuple):
    separator: str
    columns: list[str]
    start: int  # lines before the first row


def _layout(text: str) -> _Layout | None:
    lines = lines_of(text[:_SNIFFED])[:_TITLE_ROWS]
    declared = re.fullmatch(r'"?sep=(.)"?[,;\s]*', lines[0], re.IGNORECASE)  # Excel's way to name the separator
    for number, line in enumerate(lines):
        for separator in [declared[1]] if declared else _SEPARATORS:
            if _names_columns(cells := _cells(line, separator)):
                return _Layout(separator, cells, number + 1)
        for separator in [declared[1]] if declared else _SEPARATORS:
            cells = _cells(line, separator)
            if len(cells) == 2 and is_media(cells[0]) and re.search(r"[^\W\d_]", cells[1]):
                above = [other for other in lines[bool(declared) : number] if other.strip()]
                return None if above else _Layout(separator, ["path", "caption"], number)
    return None


def _records(lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each with its first line. A stray quote spoils no row but its own."""
    start = 0
    while start < len(lines):
        rest = (lines[index] + "\n" for index in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells, used = next(reader), reader.line_num
        except csv.Error:
            cells, used = _cells(lines[start], separator), 1
        if sum(any(map(is_media, line.split(separator))) for line in lines[start : start + used]) > 1:
            cells, used = _cells(lines[start], separator), 1
        yield start, cells
        start += used


def _table(path: Path, text: str) -> Iterator[Row]:
    if (layout := _layout(text)) is None:
        raise UserError(
            f"{path} has no header that names a path and a caption (it starts {lines_of(text[:80])[0]!r}); "
            "name two columns path and caption"
        )
    separator, columns, start = layout
    while not columns[-1].strip():
        columns.pop()
    lines = lines_of(text)[start:]
    for index, cells in _records(lines, separator):
        where, last = f"line {start + index + 1} of {path.name}", len(columns) - 1
        if not "".join(cells).strip() or cells[: last + 1] == columns:
            continue
        if "".join(cells[last + 1 :]).strip():
            if _plain(columns[last]) not in _CAPTIONS or '"' in lines[index]:
                yield Row(where, fault=f"{where} has more cells than the header; quote those that hold {separator!r}")
                continue
            cells[last] = lines[index].split(separator, last)[last].rstrip(separator)  # typed without quotes
        yield _row(dict(zip(columns, cells, strict=False)), where)


def _json_lines(path: Path, text: str) -> Iterator[Row]:
    for number, line in enumerate(lines_of(text), 1):
        where = f"line {number} of {path.name}"
        try:
            if line.strip():
                yield _row(json.loads(line.strip().removesuffix(","), strict=False), where)
        except json.JSONDecodeError as error:
            yield Row(where, fault=f"{where} is not valid JSON ({error.msg}); correct it")


def _entries(value: Any) -> list[Any]:
    """Of a list, of an object that holds one, or of an object whose keys are the files. None, of anything else."""
    if isinstance(value, dict):
        lists = [entry for entry in value.values() if isinstance(entry, list) and entry and isinstance(entry[0], dict)]
        if any(map(is_media, value)):
            value = [(v if isinstance(v, dict) else {"caption": v}) | {"video_path": k} for k, v in value.items()]
        else:
            value = lists[0] if len(lists) == 1 and not _names_columns(value) else [value]
    return value if isinstance(value, list) and any(isinstance(e, dict) and _names_columns(e) for e in value) else []


def _json(path: Path, text: str) -> Iterator[Row]:
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        value = None
    except json.JSONDecodeError as error:
        if not text.lstrip().startswith("[") and (error.msg == "Extra data" or path.suffix.lower() != ".json"):
            yield from _json_lines(path, text)
            return
        raise UserError(f"{path} is not valid JSON (line {error.lineno}: {error.msg}); correct it") from error
    if not (entries := _entries(value)):
        raise UserError(f'{path} is not a manifest; write a list of {{"path": ..., "caption": ...}}')
    for number, entry in enumerate(entries, 1):
        yield _row(entry, f"entry {number} of {path.name}")


def paired_lists(files: list[Path]) -> tuple[Path, Path] | None:
    """Among one folder's files, a list of paths and its list of prompts."""
    texts = {_plain(file.stem): file for file in files if file.suffix.lower() == ".txt"}
    paths, prompts = (next((texts[n] for n in names if n in texts), None) for names in (_PATH_LISTS, _CAPTIONS))
    return (paths, prompts) if paths and prompts and is_media(lines_of(start_of(paths).strip())[0]) else None


def _pairs(paths: Path, prompts: Path) -> Iterator[Row]:
    names, captions = (lines_of(_text(path).rstrip()) for path in (paths, prompts))
    numbered = [(number, name) for number, name in enumerate(names, 1) if name.strip()]
    written = [caption for caption in captions if caption.strip()]
    if len(written) != len(numbered):
        if len(names) != len(captions) or len(written) > len(numbered):
            raise UserError(
                f"{paths} has {len(numbered)} paths, but {prompts.name} has {len(written)} prompts; "
                "write one on each line"
            )
        written = [captions[number - 1] for number, _ in numbered]
    for (number, name), caption in zip(numbered, written, strict=True):
        yield Row(f"line {number} of {paths.name} and {prompts.name}", name, caption, record={"caption": caption})


def _text(path: Path) -> str:
    limits.check_bytes(path, limits.LARGEST_MANIFEST, "split it into several data.sources")
    return read_text(path)


def start_of(path: Path, size: int = _SNIFFED) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(size)
    except OSError:
        return ""
    return io.TextIOWrapper(io.BytesIO(raw), encoding_of(raw), "replace").read()


def _names_a_file(entry: Any, stems: Callable[[], set[str]]) -> bool:
    """A playlist's or an album's JSON also has an id or a name, and a description."""
    if not (name := _row(entry, "").name):
        return False
    is_path = any(_plain(key) in set(_PATHS) - {"name", "id"} for key in entry)
    return is_path or is_media(name) or name in stems()


def looks_like_manifest(path: Path) -> bool:
    """By its start, so that a manifest with a mistake further on is reported and not passed over."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        return _layout(start_of(path)) is not None
    if path.suffix.lower() not in JSON_SUFFIXES:
        return False
    if '"kept": [' in (start := start_of(path))[:80]:  # a report of prepare, which lists clips that are elsewhere
        return False
    stems = cache(lambda: {file.stem for file in path.parent.rglob("*.*") if is_media(file.name)})
    with suppress(ValueError, RecursionError):
        return any(_names_a_file(entry, stems) for entry in _entries(json.loads(start)))
    keys = re.findall(r"""["']([^"'\n]{1,300})["']\s*:""", start)
    named = {_plain(key) for key in keys}.intersection(_PATHS) - {"name", "id"}
    return (bool(named) and _names_columns(keys)) or bool(re.match(r'\s*\{\s*"', start) and keys and is_media(keys[0]))


def read_rows(path: Path) -> list[Row]:
    """`path` may be either of two paired lists."""
    pair = paired_lists(sorted(path.parent.iterdir())) if path.suffix.lower() == ".txt" else None
    if pair is not None and path.name in (pair[0].name, pair[1].name):
        rows = _pairs(*pair)
    elif path.suffix.lower() in JSON_SUFFIXES:
        rows = _json(path, _text(path))
    elif path.suffix.lower() in (*TABLE_SUFFIXES, ".txt"):
        rows = _table(path, _text(path))
    else:
        raise UserError(f"'{path}' is no folder, clip or manifest; give a folder, or save a table as .csv or .jsonl")
    found = list(itertools.islice(rows, limits.MOST_ROWS + 1))
    if len(found) > limits.MOST_ROWS:
        raise UserError(f"{path} is too long: the limit is {limits.MOST_ROWS} rows; split it into several data.sources")
    return found
