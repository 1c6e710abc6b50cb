"""Filling a template. Everything that it is given is escaped, so captions and settings stay text."""

import functools
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from lightning_video.core.decoding import opened
from lightning_video.core.errors import UserError
from lightning_video.core.files import publishing
from lightning_video.core.playing import playable, player
from lightning_video.core.video_in import frame_rate, read_video
from lightning_video.reports import charts

MOST_BYTES = 1_000_000  # of a video that is not encoded again


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    settings: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "undefined": jinja2.StrictUndefined}
    templates = jinja2.Environment(loader=loader, autoescape=True, **settings)
    templates.globals["frame"] = charts
    return templates


def _as_it_is(path: Path) -> bytes | None:
    """The file itself, if it is small and every browser plays it."""
    with opened(path) as stream:
        plays = stream.codec_context.pix_fmt == "yuv420p"
    return path.read_bytes() if plays and path.stat().st_size < MOST_BYTES else None


@functools.lru_cache(maxsize=32)
def _embedded(path: Path, changed: int) -> Markup:
    try:
        return Markup(player(_as_it_is(path) or playable(read_video(path).frames, frame_rate(path) or 1)))
    except UserError as error:
        return Markup("<p class='failed'>{}</p>").format(error)


def video(path: Path) -> Markup:
    return _embedded(path, path.stat().st_mtime_ns)


def write_page(path: Path, template: str, **values: Any) -> None:
    with publishing(path) as draft:
        draft.write_text(_templates().get_template(template).render(**values), encoding="utf-8", errors="replace")
