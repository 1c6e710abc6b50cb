"""Rendering report templates. Every value is escaped, so captions and settings cannot inject HTML."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
import yaml
from markupsafe import Markup

from lightning_video.core.errors import UserError
from lightning_video.core.files import publishing
from lightning_video.media.decoding import opened
from lightning_video.media.playing import picture, playable, player
from lightning_video.media.video_in import frame_rate, read_video
from lightning_video.reports import charts

MOST_BYTES = 1_000_000  # a larger video is re-encoded before it is embedded
# Matches the folders of an absolute path, whose names may hold a few spaces. A checkpoint keeps its run's folder.
_FOLDER = r"""(?:[^/\s]*[^/\s,:=\[{('"]|(?:[^/\s,;:='"]+ ){1,3}[^/\s,;:='"(\[]+)/(?!checkpoints/step_)"""
_FOLDERS = re.compile(rf"(?<![\w/.<~*)\]])/(?![/\s]|$)(?:{_FOLDER})*")


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    settings: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "undefined": jinja2.StrictUndefined}
    templates = jinja2.Environment(loader=loader, autoescape=True, **settings)
    templates.globals["frame"] = charts
    templates.filters["yaml"] = lambda value: (
        yaml.safe_dump(value, sort_keys=False, allow_unicode=True) if value else ""
    )
    return templates


def _playable_bytes(path: Path) -> bytes | None:
    """The file itself, if it is small and every browser plays it."""
    with opened(path) as stream:
        plays = stream.codec_context.pix_fmt == "yuv420p"
    return path.read_bytes() if plays and path.stat().st_size < MOST_BYTES else None


@functools.lru_cache(maxsize=256)
def _embedded(path: Path, changed: int) -> Markup:
    try:
        if path.suffix == ".png":
            return Markup(picture(read_video(path).frames[0]))
        return Markup(player(_playable_bytes(path) or playable(read_video(path).frames, frame_rate(path) or 1)))
    except UserError as error:
        return Markup("<p class='failed'>{}</p>").format(str(error).replace(str(path), path.name))


def video(path: Path) -> Markup:
    return _embedded(path, path.stat().st_mtime_ns)


def _folders_in(value: Any) -> Iterable[Path]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _folders_in(each)
    elif isinstance(value, str | Path) and Path(value).is_absolute():
        yield from Path(str(value).partition("/checkpoints/step_")[0]).parents[:-1]


def _without_folders(value: Any, known: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: each if key == "captions" else _without_folders(each, known) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_folders(each, known) for each in value]
    if type(value) is not str:
        return value
    for folder in known:  # these may hold characters that `_FOLDERS` misses
        value = re.sub(rf"(?<![\w/]){re.escape(folder)}/", "/", value)
    return _FOLDERS.sub("", value)


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render `template` to `path`. Pages get shared, so absolute paths are cut to their last name."""
    known = sorted(map(str, set(_folders_in([path.parent, values]))), key=len, reverse=True)
    text = _templates().get_template(template).render(**_without_folders(values, known))
    with publishing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")
