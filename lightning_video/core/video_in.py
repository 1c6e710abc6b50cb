"""Reading clips, stills and frame folders as a player shows them."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from lightning_video.core.errors import UserError

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv", ".flv"}
    | {".ogv", ".3gp", ".mxf"}
)
IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff"})
DEFAULT_FPS = 16.0  # of pictures, which have no rate of their own
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}

log = logging.getLogger(__name__)

Frame = tuple[float, np.ndarray]  # seconds from the first frame, and uint8 [H, W, 3]


class Video(NamedTuple):
    frames: Tensor  # uint8 [T, H, W, 3]
    times: Tensor  # seconds, [T]


def is_clutter(path: Path) -> bool:
    """Whether an operating system, not the user, put this here."""
    return path.name.startswith(".") or path.name == "__MACOSX"


def natural_order(path: Path) -> list[Any]:
    return [int(part) if index % 2 else part.lower() for index, part in enumerate(re.split(r"(\d+)", str(path)))]


def _picture(image: Image.Image) -> np.ndarray:
    """RGB, over black where it is transparent."""
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    rgba = image.convert("RGBA")
    return np.array(Image.alpha_composite(Image.new("RGBA", image.size, "black"), rgba).convert("RGB"))


def _pictures(path: Path) -> Iterator[Frame]:
    files = [path]
    if path.is_dir():
        files = [p for p in path.iterdir() if p.suffix.lower() in IMAGE_SUFFIXES and not is_clutter(p)]
    for index, file in enumerate(sorted(files, key=natural_order)):
        try:
            with Image.open(file) as image:
                pixels = _picture(ImageOps.exif_transpose(image))
        except OSError as error:
            raise UserError(f"{file} cannot be read as a picture ({error}); replace or remove it") from error
        yield index / DEFAULT_FPS, pixels


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The picture stream, which a cover image is not."""
    try:
        with path.open("rb") as file, av.open(file, "r", metadata_errors="ignore") as container:
            streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
            if not streams:
                raise UserError(f"{path} has no video stream; remove it")
            yield streams[0]
    except (av.FFmpegError, OSError) as error:
        cause = "it is empty" if not path.stat().st_size else f"damaged, truncated or not a video: {error.strerror}"
        raise UserError(f"{path} cannot be decoded ({cause}); replace or remove it") from error


def _displayed(frame: av.VideoFrame, pixel_shape: Fraction | None) -> np.ndarray:
    square: dict[str, Any] = {"width": round(frame.width * (pixel_shape or 1)), "interpolation": "LANCZOS"}
    if any(component.is_alpha for component in frame.format.components):
        pixels = _picture(Image.fromarray(frame.to_ndarray(format="rgba", **square)))
    else:
        pixels = frame.to_ndarray(format="rgb24", **square)
    side = frame.side_data.get("DISPLAYMATRIX")
    if side is not None:  # a stored (x, y) is shown at (a x + c y, b x + d y)
        (a, b, _), (c, d, _), _ = np.frombuffer(bytes(side), np.int32).reshape(3, 3).tolist()
        if abs(b) > abs(a):
            pixels, a, d = pixels.transpose(1, 0, 2), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(pixels)


def _decoded(stream: Any, path: Path) -> Iterator[av.VideoFrame]:
    decoder = stream.codec_context
    if {key.lower(): value for key, value in stream.metadata.items()}.get("alpha_mode") == "1":
        # FFmpeg's own VP8 and VP9 decoders drop the alpha plane.
        decoder = av.CodecContext.create("libvpx-vp9" if decoder.name == "vp9" else "libvpx", "r")
    packets = 0
    for packet in stream.container.demux(stream):
        packets += bool(packet.size) and not packet.is_corrupt
        yield from decoder.decode(packet)
    if packets < stream.frames and "mp4" in stream.container.format.name:  # other headers may count loosely
        log.warning("%s is truncated: it holds %d of its %d frames, which are used.", path, packets, stream.frames)


def _clip(path: Path) -> Iterator[Frame]:
    with _opened(path) as stream:
        first = None
        for index, frame in enumerate(_decoded(stream, path)):
            if transfer := _HDR_TRANSFERS.get(frame.color_trc):
                raise UserError(
                    f"{path} is HDR ({transfer} transfer), which is not tone-mapped here; convert it to SDR"
                )
            time = index / _rate(stream) if frame.pts is None else float(frame.pts * stream.time_base)
            first = time if first is None else first
            yield time - first, _displayed(frame, stream.sample_aspect_ratio)


def _rate(stream: Any) -> float:
    return float(stream.average_rate or stream.guessed_rate or DEFAULT_FPS)


def _is_pictures(path: Path) -> bool:
    if not path.exists():
        raise UserError(f"{path} does not exist; give a video, a picture or a folder of frames")
    return path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES


def frame_rate(path: Path) -> float:
    """The mean rate, from the header."""
    if _is_pictures(path):
        return DEFAULT_FPS
    with _opened(path) as stream:
        return _rate(stream)


def iter_frames(path: Path) -> Iterator[Frame]:
    """One frame at a time, all of one size."""
    size = None
    for time, pixels in _pictures(path) if _is_pictures(path) else _clip(path):
        if size not in (None, pixels.shape):
            raise UserError(f"{path} changes size at {time:.2f} s; give all its frames one size")
        size = pixels.shape
        yield time, pixels
    if size is None:
        raise UserError(f"{path} holds no frames; give a video, a picture or a folder of frames")


def read_video(path: str | Path) -> Video:
    """A whole clip, still or frame folder."""
    times, frames = zip(*iter_frames(Path(path)), strict=True)
    return Video(torch.from_numpy(np.stack(frames)), torch.tensor(times, dtype=torch.float64))


def resampled(frames: Iterable[Frame], fps: float) -> Iterator[np.ndarray]:
    """The frame nearest in time to each tick of a steady rate, starting at the first frame."""
    tick, start, before, gap = 0, 0.0, None, 1 / fps
    for time, pixels in frames:
        if before is None:
            start = time
        else:
            gap = time - before[0]
            while start + tick / fps < time - gap / 2:
                tick += 1
                yield before[1]
        before = time, pixels
    while before is not None and start + tick / fps < before[0] + max(gap - 0.5 / fps, 1e-6):
        tick += 1
        yield before[1]


def fitted(pixels: np.ndarray, height: int, width: int) -> Tensor:
    """One frame, centre-cropped to this shape and resized, as `[3, height, width]` in [-1, 1]."""
    rows, columns, _ = pixels.shape
    keep_rows, keep_columns = max(min(rows, columns * height // width), 1), max(min(columns, rows * width // height), 1)
    top, left = (rows - keep_rows) // 2, (columns - keep_columns) // 2
    cropped = torch.from_numpy(pixels)[top : top + keep_rows, left : left + keep_columns].permute(2, 0, 1)
    return F.interpolate(cropped[None].float(), (height, width), mode="bilinear", antialias=True)[0] / 127.5 - 1
