"""Translating the data set file of musubi-tuner or diffusion-pipe into an experiment."""

import copy
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from lightning_video.backbones.codec import TIME_STRIDE
from lightning_video.cli.command import literal
from lightning_video.cli.imported import arguments_for, write_experiment
from lightning_video.core.errors import UserError, about
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Positive, explained
from lightning_video.datasets.buckets import same_area
from lightning_video.datasets.json_files import read_json
from lightning_video.datasets.locating import Locator
from lightning_video.datasets.text_files import read_text
from lightning_video.media import limits

Tree = dict[str, Any]
_Pair = tuple[Count, Count]  # width and height
_Ratio = Annotated[float, Field(ge=0.05, le=20)]  # width over height
_RATIOS = (1, 5 / 4, 4 / 3, 3 / 2, 16 / 9, 2, 7 / 3)  # with their inverses, they stand in for musubi-tuner's buckets
_MEDIA = ("image_directory", "video_directory", "image_jsonl_file", "video_jsonl_file")
_REASONS = {
    r"cache_directory": "the cache is in data.cache",
    r"(\w+_)?control_\w+|\w+_control": "control inputs are not supported",
    r"source_fps": "frame rates are read from the clips' timestamps",
    r"bucket_no_upscale": "smaller media are scaled up to their bucket",
    r"shuffle_tags|cache_shuffle_\w+": "captions are not shuffled",
    r"skip_empty_caption": "an item without a caption is always skipped",
}
_UNUSED = "this import does not know it, or it has no effect where it stands"


class _File:
    """A data set file. It notes which settings have been used, so that the others can be named."""

    def __init__(self, path: Path) -> None:
        text = read_text(path) if path.is_file() and path.stat().st_size <= limits.LARGEST_RECIPE else None
        if text is None:
            raise UserError(f"{path} does not exist, or is too large for a data set file; give the .toml file")
        try:
            self.path, self.values = path, tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            fix = "write a Windows path in single quotes" if "\\" in text else "correct it"
            raise UserError(f"{path} is not valid TOML ({error}); {fix}") from error
        self.used: set[tuple[int, str]] = set()  # the identity of a table, and a key of it
        self.notes: dict[str, list[str]] = defaultdict(list)  # by reason, what is ignored

    def tables(self, name: str) -> list[Tree]:
        self.used.add((id(self.values), name))
        found = value if isinstance(value := self.values.get(name, []), list) else [value]
        if not all(isinstance(each, dict) for each in found):
            raise UserError(f"{name} is no table; begin each entry with [[{name}]]")
        return found

    def note_unused(self, *tables: Tree) -> None:
        for key in (key for table in tables for key in table if (id(table), key) not in self.used):
            reason = next((reason for names, reason in _REASONS.items() if re.fullmatch(names, key)), _UNUSED)
            self.notes[reason].append(key)

    def located(self, name: str) -> Path:
        """Find a path as it is written or else, also if it is another machine's, beside the file."""
        for start in (Path(), self.path.parent):
            if name and os.path.exists(path := start / os.path.expanduser(name.replace("\\", "/"))):  # noqa: PTH110, PTH111
                return absolute(path)
        if (found := Locator(self.path.parent).find(name)) is None:
            raise UserError(f"'{name}' was not found, as it is or beside {self.path.name}; correct the path")
        return found


class _Entry:
    """One data set's settings, over the file's defaults."""

    def __init__(self, file: _File, own: Tree, defaults: Tree) -> None:
        self.file, self.own, self.defaults = file, own, defaults

    def get(self, key: str, kind: Any, default: Any = ...) -> Any:
        self.file.used |= {(id(self.own), key), (id(self.defaults), key)}
        if (value := self.own.get(key, self.defaults.get(key, default))) is ...:
            raise UserError(f"{key} is missing; set it")
        with explained("", {key: value}):
            return default if value is default else TypeAdapter(dict[str, kind]).validate_python({key: value})[key]

    def path(self, key: str) -> Path:
        name = self.get(key, str)
        with about(key):
            return self.file.located(name)


def _sizes(resolution: int | tuple[int, int], ratios: list[float] | None) -> list[list[int]]:
    """List [height, width] at a resolution's area for each ratio, or else the resolution itself."""
    width, height = (resolution, resolution) if isinstance(resolution, int) else resolution
    # Wan 2.2 5B and LTX-2 need multiples of 32, so the buckets have them if the resolution does.
    unit = 32 if not (height % 32 or width % 32) and min(height, width) >= 256 else 16
    shapes = [(10**6, round(10**6 * ratio)) for ratio in ratios or [width / height]]
    return [list(size) for size in dict.fromkeys(same_area((height, width), shape, unit) for shape in shapes)]


def _length(frames: int) -> int:
    return frames - (frames - 1) % TIME_STRIDE


def _extractions(entry: _Entry) -> Iterator[Tree]:
    """Yield the settings of a source for each length that musubi-tuner takes from a clip."""
    how = entry.get("frame_extraction", Literal["head", "chunk", "slide", "uniform", "full"], "head")
    if how == "full":
        yield {"lengths": [_length(entry.get("max_frames", Count, 129))]}
        return
    starts = {"stride": entry.get("frame_stride", Count, 1)} if how == "slide" else {}
    starts |= {"windows": entry.get("frame_sample", Count, 1)} if how == "uniform" else {}
    for length in sorted(set(map(_length, entry.get("target_frames", Annotated[list[Count], Field(min_length=1)])))):
        yield {"lengths": [length], "shortest": length} | ({"stride": length} if how == "chunk" else starts)


def _musubi(entry: _Entry) -> Iterator[Tree]:
    if len(keys := [key for key in _MEDIA if key in entry.own]) != 1:
        raise UserError(f"it needs exactly one of {', '.join(_MEDIA)}")
    source: Tree = {"path": entry.path(key := keys[0])}
    if key.endswith("directory"):
        source["only"] = "pictures" if key.startswith("image") else "clips"
        source["caption_suffix"] = "." + entry.get("caption_extension", str, ".txt").lstrip(".")
    resolution = entry.get("resolution", Count | _Pair, (960, 544))
    own = 1 if isinstance(resolution, int) else resolution[0] / resolution[1]
    ratios = [each for ratio in (own, *_RATIOS) for each in (ratio, 1 / ratio)]
    source["size"] = _sizes(resolution, ratios if entry.get("enable_bucket", bool, False) else None)
    for lengths in _extractions(entry) if key.startswith("video") else [{}]:
        yield source | lengths


def _ratios(entry: _Entry) -> list[float]:
    if listed := entry.get("ar_buckets", list[_Ratio | _Pair], None):
        entry.get("enable_ar_bucket", bool, True)
        return [each[0] / each[1] if isinstance(each, tuple) else each for each in listed]
    if not entry.get("enable_ar_bucket", bool, False):
        return [1.0]
    least, most = entry.get("min_ar", Positive), entry.get("max_ar", Positive)
    count = entry.get("num_ar_buckets", Annotated[int, Field(ge=1, le=1000)])
    return [least * (most / least) ** (number / max(count - 1, 1)) for number in range(count)]


def _diffusion_pipe(entry: _Entry) -> Iterator[Tree]:
    source: Tree = {"path": (folder := entry.path("path")), "caption_suffix": ".txt"}
    if (captions := folder / "captions.json").is_file():
        source, listed = {"path": captions}, read_json(captions)
        if isinstance(listed, dict) and any(isinstance(each, list) and len(each) > 1 for each in listed.values()):
            entry.file.notes["an item has one caption"].append(f"all but each item's first in {captions}")
    if lengths := sorted({_length(each) for each in entry.get("frame_buckets", list[Count], [1])} - {1}):
        source |= {"lengths": lengths, "shortest": lengths[0]}
    else:
        source["only"] = "pictures"
    if prefix := entry.get("caption_prefix", str, ""):
        source["prefix"] = prefix
    if entry.get("mask_path", str, ""):
        source["mask_path"] = entry.path("mask_path")
    ratios = _ratios(entry)
    for resolution in entry.get("resolutions", Annotated[list[Count | _Pair], Field(min_length=1)]):
        yield source | {"size": _sizes(resolution, ratios)}


def _sources(file: _File) -> tuple[dict[str, Tree], list[int]]:
    """Return the sources by name, and the batch sizes that the entries ask for."""
    general, datasets, directories = file.tables("general"), file.tables("datasets"), file.tables("directory")
    if bool(datasets) == bool(directories):
        raise UserError(
            f"{file.path} needs either [[datasets]], as musubi-tuner's has, or [[directory]], as diffusion-pipe's has; "
            "give the data set's file, not the training's"
        )
    table, read = ("datasets", _musubi) if datasets else ("directory", _diffusion_pipe)
    sources, batch_sizes = dict[str, Tree](), []
    for number, own in enumerate(datasets or directories, 1):
        entry = _Entry(file, own, general[0] if datasets and general else file.values)
        with about(f"[[{table}]] number {number}"):
            repeats = entry.get("num_repeats", Count, 1)
            batch_sizes += [entry.get("batch_size", Count, 1)] if datasets else []
            for source in read(entry):
                name = re.sub(r"[^a-z0-9]+", "_", source["path"].stem.lower()).strip("_")
                texts = {key: literal(str(value)) for key, value in source.items() if isinstance(value, str | Path)}
                key = f"{name if name[:1].isalpha() else 'source'}_{len(sources) + 1}"
                sources[key] = copy.deepcopy(source) | texts | {"repeats": repeats}
    file.note_unused(file.values, *general, *datasets, *directories)
    return sources, batch_sizes


def translate(path: Path) -> tuple[Tree, dict[str, list[str]]]:
    """Return an experiment that trains `wan` on the file's data, and by reason what it ignores."""
    sources, batch_sizes = _sources(file := _File(path))
    tree: Tree = {"defaults": ["wan", "_self_"], "data": {"sources": sources}}
    if batch_sizes:
        tree["data"]["batch_size"] = min(batch_sizes)
    if len(set(batch_sizes)) > 1:
        file.notes[f"a run has one batch size, here {min(batch_sizes)}"].append("the larger batch_size")
    if (longest := max(length for each in sources.values() for length in each.get("lengths", [1]))) > 1:
        tree["regime"] = {"window": {"chunk": f"${{latent_frames:{longest}}}"}}
    return tree, {reason: list(dict.fromkeys(names)) for reason, names in file.notes.items()}


def import_dataset(path: Path, output: Path) -> None:
    with about("recipe"):
        tree, ignored = translate(path)
    write_experiment(output, f"the data set {path.name}", tree, ignored)
    print(f"Translated the data set into {len(tree['data']['sources'])} sources in {output}")
    print(f"See its clips with: python -m lightning_video.prepare {arguments_for(output)} dry_run=true")
    print(f"Run it with: python -m lightning_video.run {arguments_for(output)}")
