"""Writing videos, pictures, frame folders and labelled comparisons."""

from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from lightning_video.core.errors import UserError
from lightning_video.core.files import check_writable, is_taken, publishing, writing
from lightning_video.media.sound import sound_of

_CODECS = {".mp4": "libx264", ".mov": "libx264", ".mkv": "libx264", ".webm": "libvpx-vp9"}
_JPEG = {"quality": 95, "subsampling": 0}
_PICTURES: dict[str, dict[str, Any]] = {".png": {}, ".jpg": _JPEG, ".jpeg": _JPEG, ".webp": {"lossless": True}}
_PICTURES |= {".bmp": {}, ".tif": {}, ".tiff": {}}
_BT709 = 1
_TICK = Fraction(1, 90000)  # the time base of variable-rate video


def to_frames(pixels: Tensor) -> Tensor:
    """`[..., 3, T, H, W]` in [-1, 1] as uint8 `[..., T, H, W, 3]` on the CPU."""
    return ((pixels.float().clamp(-1, 1) + 1) * 127.5).round().byte().movedim(-4, -1).cpu()


class Original(NamedTuple):
    """The properties of the source footage that an edited result keeps."""

    times: Sequence[float] | None = None  # each frame's time in seconds, if the rate is variable
    names: Sequence[str] | None = None  # each frame's file name, for a folder
    sound: Path | None = None  # the video file whose audio is copied
    whole: bool = True  # whether every source frame is written; if not, the audio is cut
    profiles: Sequence[bytes | None] = ()  # the ICC profile of each frame, for PNG files


def is_folder(path: Path) -> bool:
    return path.is_dir() or not path.suffix


def is_picture(path: Path) -> bool:
    return not is_folder(path) and path.suffix.lower() in _PICTURES


def check_output(path: Path, picture: bool = False, **inputs: Path | None) -> None:
    """Refuse a path that cannot be written or would overwrite one of `inputs`. `picture` allows picture formats."""
    for name, source in inputs.items():
        if source is not None and path.exists() and path.samefile(source):
            raise UserError(f"{path} is the {name}, which would be lost; give another name")
    check_writable(path.absolute())
    if is_folder(path):
        if is_taken(path):
            raise UserError(f"{path} is not empty, and old frames would mix with new ones; give a new folder")
    elif path.suffix.lower() not in (known := [*(_PICTURES if picture else ()), *_CODECS]):
        raise UserError(f"cannot write '{path.suffix}'; use {', '.join(known)}, or no suffix for a folder of PNGs")


def encode(path: Path, frames: Iterable[Tensor], fps: float, original: Original = Original(), crf: int = 12) -> None:
    with writing(path), av.open(path, "w") as container, sound_of(original.sound, container) as sound:
        rate = Fraction(fps).limit_denominator(1001)
        codec, options = _CODECS[path.suffix.lower()], {"crf": str(crf), "b": "0"}
        if codec == "libx264":  # on some processors the same frames would otherwise give different files
            options["x264-params"] = "cpu-independent=1"
        stream: Any = container.add_stream(codec, rate=rate, options=options)
        context = stream.codec_context
        context.colorspace = context.color_primaries = context.color_trc = _BT709
        context.time_base = tick = 1 / rate if original.times is None else _TICK
        last_length = 1 / rate
        if original.times is not None:
            if (rest := len(original.times) / rate - Fraction(original.times[-1])) > tick:
                last_length = rest  # keeps the mean rate
            context.max_b_frames = 0  # with B-frames, an MP4 misstates the length of uneven frames

        def mux(packets: Iterable[av.Packet]) -> None:
            for packet in packets:
                packet.duration = round(last_length / tick)  # matters only for the last frame
                container.mux(packet)

        stamp = -1
        for index, pixels in enumerate(frames):
            if index == 0:
                stream.height, stream.width = pixels.shape[:2]
                stream.pix_fmt = "yuv444p" if stream.height % 2 or stream.width % 2 else "yuv420p"
            frame = av.VideoFrame.from_ndarray(pixels.contiguous().numpy(), format="rgb24")
            frame = frame.reformat(format=stream.pix_fmt, dst_colorspace="itu709", dst_color_range=1)
            stamp = index if original.times is None else max(round(original.times[index] / tick), stamp + 1)
            frame.pts, frame.time_base = stamp, tick
            mux(stream.encode(frame))
            sound.copy_until(float(stamp * tick + 1 / rate))
        mux(stream.encode())
        sound.finish(whole=original.whole)


def write_video(path: Path, frames: Iterable[Tensor], fps: float, original: Original = Original()) -> None:
    """Write uint8 `[H, W, 3]` frames as they come: to a video file, or to a folder of PNGs."""
    check_output(path)
    as_folder = is_folder(path)
    with publishing(path) as draft:
        if as_folder:
            draft.mkdir()
            for index, pixels in enumerate(frames):
                name = f"{index:06d}" if original.names is None else original.names[index]
                profile = original.profiles[index] if index < len(original.profiles) else None
                Image.fromarray(pixels.numpy()).save(draft / f"{name}.png", icc_profile=profile)
        else:
            encode(draft, frames, fps, original)


def write_picture(path: Path, pixels: Tensor, profile: bytes | None = None) -> None:
    """Write uint8 `[H, W, 3]`, losslessly unless it is a JPEG."""
    check_output(path, picture=True)
    with publishing(path) as draft:
        Image.fromarray(pixels.numpy()).save(draft, icc_profile=profile, **_PICTURES[path.suffix.lower()])


def comparison(rows: Mapping[str, Tensor], captions: Iterable[str]) -> Tensor:
    """Lay out a grid: a row of clips, uint8 `[N, T, H, W, 3]`, under each label, and a caption under each column."""
    count, length, height, width, _ = next(iter(rows.values())).shape
    zoom, scale = max(128 // min(height, width), 1), max(min(height, width) // 200, 1)  # of small clips, and of text
    bar, gap, font = 20 * scale, 4 * scale, ImageFont.load_default(12 * scale)
    height, width = height * zoom, width * zoom
    board = Image.new("RGB", (count * (width + gap) + gap, len(rows) * (height + bar) + bar), "white")
    pen = ImageDraw.Draw(board)
    for row, label in enumerate(rows):
        pen.text((gap, row * (height + bar) + 3), label, "black", font)
    small = ImageFont.load_default(10 * scale)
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
