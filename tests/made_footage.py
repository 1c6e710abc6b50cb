"""Footage made on the spot: the pattern of tests/footage, in the forms that cameras and editors give it."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image

PANELS = np.array([[[200, 40, 40], [40, 190, 60]], [[40, 60, 200], [225, 205, 45]]], np.uint8)


def pattern(number=0, height=48, width=64):
    """Four panels, and across the middle a counter of six binary cells."""
    frame = PANELS[np.arange(height)[:, None] * 2 // height, np.arange(width) * 2 // width]
    for cell in range(6):
        lit = number >> (5 - cell) & 1
        frame[5 * height // 12 : 7 * height // 12, (cell + 1) * width // 8 : (cell + 2) * width // 8] = 30 + 195 * lit
    return frame


def counter(frame):
    height, width, _ = frame.shape
    cells = [np.asarray(frame)[height // 2, (2 * cell + 3) * width // 16].mean() > 128 for cell in range(6)]
    return sum(int(lit) << (5 - cell) for cell, lit in enumerate(cells))


def quadrants(frame):
    frame, row, column = np.asarray(frame), frame.shape[0] // 2, frame.shape[1] // 2
    parts = frame[:row, :column], frame[:row, column:], frame[row:, :column], frame[row:, column:]
    return np.stack([part.mean((0, 1)) for part in parts])


def patterns(count, height=48, width=64):
    return [pattern(number, height, width) for number in range(count)]


def write_clip(path, frames, codec="libx264", layout="yuv420p", *, rate=16, stamps=None, matrix="itu601", **more):
    """`stamps` are in frames. `options` go to the encoder, `muxer` to the container, and `edit` gets the stream."""
    with av.open(path, "w", options=more.get("muxer", {})) as container:
        options = {"crf": "12"} if codec.startswith(("libx26", "libsvt")) else {"b": "4M"}
        options |= {"x265-params": "log-level=none"} if codec == "libx265" else {}
        stream = container.add_stream(codec, rate=rate, options=options | more.get("options", {}))
        (stream.height, stream.width), stream.pix_fmt = frames[0].shape[:2], layout
        stream.codec_context.thread_count = 1
        for name, value in more.get("tags", {}).items():
            setattr(stream.codec_context, name, value)
        more.get("edit", id)(stream)
        for index, pixels in enumerate(frames):
            source = "rgb48le" if pixels.dtype == np.uint16 else "rgba" if pixels.shape[2] == 4 else "rgb24"
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format=source)
            span = 2 if layout.startswith("yuvj") else 1
            frame = frame.reformat(format=layout, dst_colorspace=matrix, dst_color_range=span, threads=1)
            frame.pts, frame.time_base = stamps[index] if stamps else index, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def captioned(path, count, height=48, width=64, **settings):
    """A clip whose caption is its name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".txt").write_text(path.stem, encoding="utf-8")
    first = settings.pop("first", 0)
    return write_clip(path, patterns(first + count, height, width)[first:], **settings)


def mixed_folder(folder):
    """Uneven buckets: three wide clips, a tall one, a short one and a still."""
    for number in range(3):
        captioned(folder / f"wide{number}.mp4", 28, 36, 64, first=number)
    captioned(folder / "tall.mp4", 28, 64, 36)
    captioned(folder / "short.mp4", 7, 36, 64)
    Image.fromarray(pattern(0, 64, 64)).save(folder / "photo.png")
    (folder / "photo.txt").write_text("photo")
    return folder
