"""Filling a template. Everything that it is given is escaped, so captions and settings stay text."""

import functools
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from lightning_video.core.errors import UserError
from lightning_video.core.files import publishing
from lightning_video.core.playing import playable, player
from lightning_video.core.video_in import frame_rate, read_video
from lightning_video.reports import charts


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    settings: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "undefined": jinja2.StrictUndefined}
    templates = jinja2.Environment(loader=loader, autoescape=True, **settings)
    templates.globals["frame"] = charts
    return templates


@functools.lru_cache(maxsize=32)
def _embedded(path: Path, changed: int) -> Markup:
    try:
        return Markup(player(playable(read_video(path).frames, frame_rate(path) or 1)))
    except UserError as error:
        return Markup("<p class='failed'>{}</p>").format(error)


def video(path: Path) -> Markup:
    return _embedded(path, path.stat().st_mtime_ns)


def write_page(path: Path, template: str, **values: Any) -> None:
    with publishing(path) as draft:
        draft.write_text(_templates().get_template(template).render(**values), encoding="utf-8", errors="replace")
