"""Writing videos, frame folders and labelled comparisons."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from lightning_video.core.errors import UserError
from lightning_video.core.files import check_writable, is_taken, publishing

_CODECS = {".mp4": "libx264", ".mov": "libx264", ".mkv": "libx264", ".webm": "libvpx-vp9"}
_BT709 = 1


def to_frames(pixels: Tensor) -> Tensor:
    """`[..., 3, T, H, W]` in [-1, 1] as uint8 `[..., T, H, W, 3]` on the CPU."""
    return ((pixels.float().clamp(-1, 1) + 1) * 127.5).round().byte().movedim(-4, -1).cpu()


def check_output(path: Path) -> None:
    check_writable(path.absolute())
    if path.is_dir() or not path.suffix:
        if is_taken(path):
            raise UserError(f"{path} is not empty, and old frames would mix with new ones; give a new folder")
    elif path.suffix.lower() not in _CODECS:
        raise UserError(f"cannot write '{path.suffix}'; use {', '.join(_CODECS)}, or no suffix for a folder of PNGs")


def _encode(path: Path, frames: Iterable[Tensor], fps: float) -> None:
    with av.open(path, "w") as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream: Any = container.add_stream(_CODECS[path.suffix.lower()], rate=rate, options={"crf": "12", "b": "0"})
        context = stream.codec_context
        context.colorspace = context.color_primaries = context.color_trc = _BT709
        for index, pixels in enumerate(frames):
            if index == 0:
                stream.height, stream.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(pixels.contiguous().numpy(), format="rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="itu709", dst_color_range=1)))
        container.mux(stream.encode())


def write_video(path: Path, frames: Iterable[Tensor], fps: float) -> None:
    """Write uint8 `[H, W, 3]` frames as they come: to a video file, or to a folder of PNGs."""
    check_output(path)
    as_folder = path.is_dir() or not path.suffix
    with publishing(path) as draft:
        if as_folder:
            draft.mkdir()
            for index, pixels in enumerate(frames):
                Image.fromarray(pixels.numpy()).save(draft / f"{index:06d}.png")
        else:
            _encode(draft, frames, fps)


def comparison(rows: Mapping[str, Tensor], captions: Iterable[str]) -> Tensor:
    """A row of clips, uint8 `[N, T, H, W, 3]`, under each label, and a caption under each column."""
    count, length, height, width, _ = next(iter(rows.values())).shape
    zoom, bar, gap, font = max(128 // min(height, width), 1), 20, 4, ImageFont.load_default(12)
    height, width = height * zoom, width * zoom
    board = Image.new("RGB", (count * (width + gap) + gap, len(rows) * (height + bar) + bar), "white")
    pen = ImageDraw.Draw(board)
    for row, label in enumerate(rows):
        pen.text((gap, row * (height + bar) + 3), label, "black", font)
    small = ImageFont.load_default(10)
    for column, caption in zip(range(count), captions, strict=False):
        caption = caption[:200]
        while pen.textlength(caption, small) > width:
            caption = caption.removesuffix("...")[:-1] + "..."
        pen.text((gap + column * (width + gap), board.height - bar + 3), caption, "black", small)
    frames = torch.from_numpy(np.array(board)).repeat(length, 1, 1, 1)
    for row, clips in enumerate(rows.values()):
        for column, clip in enumerate(clips.repeat_interleave(zoom, 2).repeat_interleave(zoom, 3)):
            top, left = bar + row * (height + bar), gap + column * (width + gap)
            frames[:, top : top + height, left : left + width] = clip
    return frames
