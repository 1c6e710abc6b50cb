"""What `prepare` shows of the footage: a list of what is kept and skipped, and contact sheets."""

import hashlib
import io
import json
import logging
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor
from torch.nn import functional as F

from lightning_video.core.errors import UserError, about
from lightning_video.core.files import PARTIAL, check_writable, publishing, write_json
from lightning_video.datasets.cache import Cache
from lightning_video.datasets.file_clip import FileClip, printable
from lightning_video.datasets.folder import VideoFolder
from lightning_video.datasets.ranks import progress

FORMAT = 1
REPORT, SHEETS = "report.json", "contact_sheet*.png"
COLUMNS, ROWS, MOST_SHEETS = 4, 10, 10
SIDE, FRAMES, LINE, GAP = 128, 3, 14, 10  # a frame is fitted into a square of this side
MASKED = 0.25  # the brightness of what a mask hides
_FONTS = ("NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "DejaVuSans.ttf", "arial.ttf")

log = logging.getLogger(__name__)


def _earlier_report(folder: Path) -> dict[str, Any] | None:
    """The report that an earlier `prepare` left in this folder, if any."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        report = {**json.loads((folder / REPORT).read_bytes())}
        if report.keys() - {"sheets"} == {"format", "fps", "kept", "skipped", "warnings"}:
            return report
    return None


def _sheet_names(clips: int) -> list[str]:
    pages = range(1, min(math.ceil(clips / (COLUMNS * ROWS)), MOST_SHEETS) + 1)
    return [SHEETS.replace("*", f"_{page}" * (page > 1)) for page in pages]


def _own_sheets(folder: Path) -> list[Path]:
    """The earlier report's sheets that are unchanged since. An older report has no hashes, so its names decide."""
    if (report := _earlier_report(folder)) is None:
        return []
    paths = [path for name in _sheet_names(len(report["kept"])) if (path := folder / name).is_file()]
    return [p for p in paths if "sheets" not in report or report["sheets"].get(p.name) == _hash(p.read_bytes())]


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def check_folder(folder: Path) -> None:
    """Refuse an output folder that holds anything but an earlier report."""
    with about("output_dir"):
        check_writable(folder / REPORT)
    others = [path for path in folder.glob("*") if not (path.match(SHEETS) or path.name.startswith(PARTIAL))]
    if others and _earlier_report(folder) is None:
        raise UserError(f"output_dir: {folder} holds something other than a report of prepare; give a new folder")


def _preview(clip: FileClip, cache: Cache) -> Tensor:
    """The start, middle and end of the first chunk, as uint8 `[N, H, W, 3]`. What its mask hides is dimmed."""
    key, step = (clip.mask.key if clip.mask else clip.key, clip.length, SIDE), max(clip.length // (FRAMES - 1), 1)
    if (found := cache.recall("previews", key)) is not None:
        return found[0]
    frames = torch.stack(list(clip.frames(range(clip.skip, clip.skip + clip.length, step))))
    if clip.mask is not None:
        weights = (next(clip.mask.chunks(clip.length))[0, ::step, None] + 1) / 2
        frames = (frames + 1) * (MASKED + (1 - MASKED) * weights) - 1
    if (scale := SIDE / max(frames.shape[2:])) < 1:
        frames = F.interpolate(frames, [max(round(scale * n), 1) for n in frames.shape[2:]], mode="area")
    pixels = ((frames[:FRAMES] + 1) * 127.5).round().byte().permute(0, 2, 3, 1).contiguous()
    cache.remember("previews", key, pixels)
    return pixels


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Prefer a system font, since Pillow's own has no accents or other scripts."""
    for name in _FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, 11)
    return ImageFont.load_default(11)


def _sheet(clips: Sequence[tuple[int, FileClip]], cache: Cache) -> Image.Image:
    width, height, font = FRAMES * (SIDE + 2), SIDE + 3 * LINE, _font()
    size = min(len(clips), COLUMNS) * (width + GAP) + GAP, math.ceil(len(clips) / COLUMNS) * (height + GAP) + GAP
    sheet = Image.new("RGB", size, "white")
    for index, (number, clip) in enumerate(clips):
        tile = Image.new("RGB", (width, height), "#eeeeee")
        rows, columns, _ = clip.format
        lines = [f"{number}  {Path(clip.name).name}", f"{rows}x{columns}, {len(clip.spans)} x {clip.length} frames"]
        try:
            for place, pixels in enumerate(_preview(clip, cache)):
                frame = ImageOps.contain(Image.fromarray(pixels.numpy()), (SIDE, SIDE), Image.Resampling.NEAREST)
                tile.paste(frame, (place * (SIDE + 2) + (SIDE - frame.width) // 2, (SIDE - frame.height) // 2))
        except UserError as error:
            log.warning("%s is not on the contact sheet: %s", clip.name, error)
        for place, line in enumerate([*lines, clip.caption[:120]]):
            ImageDraw.Draw(tile).text((2, SIDE + place * LINE), line, "black", font)
        sheet.paste(tile, (GAP + index % COLUMNS * (width + GAP), GAP + index // COLUMNS * (height + GAP)))
    return sheet


def _chosen(clips: Sequence[FileClip]) -> list[tuple[int, FileClip]]:
    """The clips to show: all if they fit, or else the first of each bucket and an even spread of the rest."""
    room = COLUMNS * ROWS * MOST_SHEETS
    firsts = {(clip.source, clip.format, clip.length): n for n, clip in reversed(list(enumerate(clips)))}
    spread = range(0, len(clips), 1 if len(clips) <= room else math.ceil(len(clips) / max(room - len(firsts), 1)))
    return [(n + 1, clips[n]) for n in sorted({*firsts.values(), *spread})[:room]]


def write_report(folder: Path, data: VideoFolder) -> None:
    """Write the report and contact sheets of data that has been surveyed. No encoder is needed."""
    kept = [
        {"number": number, "path": printable(clip.sample.path), "caption": clip.caption}
        | {"cut": clip.sample.cut, "crop": clip.sample.crop, "height": clip.format.height, "width": clip.format.width}
        | {"chunks": len(clip.spans), "frames": clip.length, "left_out": clip.left_out}
        | {"source": clip.source, "start": clip.skip, "mask": clip.mask and printable(clip.mask.path)}
        for number, clip in enumerate(data.clips, 1)
    ]
    skipped = [{"path": printable(path), "reason": printable(reason)} for path, reason in data.skipped]
    report = {"format": FORMAT, "fps": data.check().fps, "kept": kept, "skipped": skipped, "warnings": data.notes}
    chosen, per_page = _chosen(data.clips), COLUMNS * ROWS
    sheets = {name: io.BytesIO() for name in _sheet_names(len(chosen))}
    try:
        own = _own_sheets(folder)
        for path in (folder / name for name in sheets):
            if path not in own and os.path.lexists(path):
                raise UserError(f"output_dir: {path} is not as prepare wrote it; rename it, or give a new folder")
        for page, file in enumerate(progress(sheets.values(), "Drawing contact sheets")):
            _sheet(chosen[page * per_page : (page + 1) * per_page], data.cache).save(file, "png", compress_level=1)
        for old in own:  # in this order, a kill leaves no sheet that the report does not list
            old.unlink()
        write_json(
            folder / REPORT, report | {"sheets": {name: _hash(file.getvalue()) for name, file in sheets.items()}}
        )
        for name, file in sheets.items():
            with publishing(folder / name) as draft:
                draft.write_bytes(file.getvalue())
    except OSError as error:
        raise UserError(f"output_dir: cannot write to {folder} ({error}); free space or give another folder") from error
    log.info("Report:        %s", folder / REPORT)
    log.info("Contact sheet: %s (%d clips, %d a sheet)", folder / SHEETS.replace("*", ""), len(chosen), per_page)
