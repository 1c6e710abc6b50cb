"""Files of prompts that each have settings of their own, in the forms that musubi-tuner and ai-toolkit read too."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from lightning_video.core.errors import UserError, about
from lightning_video.datasets.columns import caption_in, fields_of, is_missing
from lightning_video.datasets.prompts import SPEC, read_prompts
from lightning_video.datasets.tables import JSON_SUFFIXES, TABLE_SUFFIXES, read_table
from lightning_video.datasets.text_files import read_lines, read_text

# Each setting's flags and column names, without punctuation. Of two that are given, the later one here holds.
_NAMES = {
    "width": "w width",
    "height": "h height",
    "size": "size",
    "frames": "f framecount numframes length frames",
    "seed": "d seed",
    "steps": "s samplesteps steps",
    "guidance": "g guidancescale l cfg cfgscale guidance",
    "shift": "fs discreteflowshift shift",
    "negative": "n neg negativeprompt negative",
    "prefix": "prefix",
    "input": "i imagepath ctrlimg image picture input",
    "last": "ei endimagepath last",
}
_KNOWN = {name for names in _NAMES.values() for name in names.split()}
_FLAG = re.compile(r"(?:^|\s)--([A-Za-z_]+)(?=[\s=]|$)=?")


def _picture(given: str, folder: Path) -> str:
    """A relative path is looked for beside the file, and then in the working directory."""
    path = Path(given.strip("'\"").replace("\\", "/")).expanduser()
    return str(folder / path if (folder / path).exists() else path)


def _settings(prompt: str, fields: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    if not prompt.strip():
        raise UserError("it has settings but no prompt; write the prompt first")
    found = {own: fields[name] for own, names in _NAMES.items() for name in names.split() if name in fields}
    if ("width" in found) != ("height" in found):
        raise UserError("it gives only one side of the video; give both its width and its height")
    if "width" in found:
        found["size"] = [found.pop("height"), found.pop("width")]
    pictures = {name: _picture(str(found[name]), folder) for name in found.keys() & {"input", "last"}}
    return {"prompt": prompt.strip(), **found, **pictures}


def parse_line(line: str, folder: Path) -> dict[str, Any]:
    """Split `a cat --w 832 --h 480 --d 7` into the settings of `generate`."""
    prompt, *rest = _FLAG.split(line)
    flags = fields_of(dict(zip(rest[::2], map(str.strip, rest[1::2]), strict=True)))
    for name in flags.keys() - _KNOWN:
        raise UserError(f"--{name} is not a setting; remove it, or use --w --h --f --d --s --l --fs --n --i or --ei")
    return _settings(prompt, flags, folder)


def _document(path: Path) -> list[Any]:
    """Read a YAML list, or musubi-tuner's TOML, whose `prompt` table holds what its subsets share."""
    try:
        if path.suffix.lower() != ".toml":
            return [*(found if isinstance(found := yaml.safe_load(read_text(path)), list) else found["prompts"])]
        shared = tomllib.loads(read_text(path))["prompt"]
        return [shared | own for own in shared.pop("subset")]
    except (yaml.YAMLError, tomllib.TOMLDecodeError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} holds no list of prompts ({error}); correct it, or save lines as .txt") from error


def _entries(path: Path, columns: bool) -> dict[str, Any]:
    if (suffix := path.suffix.lower()) in (".toml", ".yaml", ".yml") and path.is_file():
        return {f"entry {number}": each for number, each in enumerate(_document(path), 1)}
    prompts = read_prompts(path)  # which checks the file
    if suffix not in (*TABLE_SUFFIXES, *JSON_SUFFIXES):
        return {f"line {number}": line for number, line in read_lines(path) if not line.lstrip().startswith("#")}
    rows = zip(read_table(path, SPEC), prompts, strict=True)
    return {place: (fields_of(row) if columns else {}) | {"prompt": text} for (place, row, _), text in rows}


def read_requests(path: Path, columns: bool = True) -> dict[str, dict[str, Any]]:
    """Return each prompt's settings, by its place in the file. With `columns`, a table's other columns give them."""
    found = {}
    for place, entry in _entries(path, columns).items():
        with about(place := f"{place} of {path}"):
            if isinstance(entry, Mapping):
                fields = {name: value for name, value in fields_of(entry).items() if not is_missing(value)}
                found[place] = _settings(fields.get("prompt") or caption_in(fields), fields, path.parent)
            else:
                found[place] = parse_line(str(entry), path.parent)
    if not found:
        raise UserError(f"{path} holds no prompt; write one on each line, without a # before it")
    return found
