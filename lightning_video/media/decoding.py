"""Decoding video files with PyAV: choosing the stream, dropping damaged frames and repairing timestamps."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.stream import Disposition

from lightning_video.core.errors import UserError
from lightning_video.media import colour, limits
from lightning_video.media.display import Display, Timed, deinterlaced
from lightning_video.media.pictures import DEFAULT_FPS, LazyFrame, Note

_BROADCAST = ("mpegts", "mpeg")  # containers whose clock may jump, and whose length is only an estimate
_INDEXED = ("mov", "matroska")  # containers in which a seek lands on a key frame
_ONE_LENGTH = ("matroska", "flv")
_JUMP = 10.0  # seconds without a frame that, in a broadcast container, mean a new clock
_SLACK = 0.25  # seconds by which an intact file may fall short of its header's length
_MAX_FAILURES = 1000  # packets that may fail before the first frame, as when a recording starts between key frames
THIS_FILE_ONLY = {"protocol_whitelist": "none"}  # blocks playlists, which could open any file or address


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Open the video stream that a player would choose, skipping cover images."""
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options=THIS_FILE_ONLY, metadata_errors="ignore") as container,
        ):
            extras = Disposition.attached_pic | Disposition.timed_thumbnails
            streams = [s for s in container.streams.video if not s.disposition & extras and s.codec_context]
            if not streams:
                raise UserError(f"{path} has no video stream that can be decoded; convert or remove it")
            stream = max(streams, key=lambda s: (bool(s.disposition & Disposition.default), s.width * s.height))
            limits.check_frame(path, stream.height, stream.width)
            limits.check_length(path, declared_seconds(stream), 0)
            yield stream
    except PermissionError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}); correct its permissions") from error
    except (av.FFmpegError, OSError) as error:
        empty = path.exists() and not path.stat().st_size
        cause = "it is empty" if empty else f"damaged, truncated or not a video: {error.strerror}"
        raise UserError(f"{path} cannot be decoded ({cause}); replace or remove it") from error


def _container(stream: Any) -> str:
    return str(stream.container.format.name.split(",")[0])


def declared_rate(stream: Any) -> float:
    if _container(stream) in ("h264", "hevc") and stream.codec_context.framerate:  # FFmpeg reports 25 for a raw stream
        return float(stream.codec_context.framerate)
    return float(stream.average_rate or stream.guessed_rate or DEFAULT_FPS)


def declared_seconds(stream: Any) -> float:
    """The length that the header states, or 0."""
    if _container(stream) == "avi":
        return float(stream.frames * stream.time_base)
    if _container(stream) == "mov":
        return float((stream.duration or 0) * stream.time_base)
    return (stream.container.duration or 0) / av.time_base if _container(stream) in _ONE_LENGTH else 0.0


def _decoder(stream: Any) -> Any:
    decoder = stream.codec_context
    has_alpha = {key.lower(): value for key, value in stream.metadata.items()}.get("alpha_mode") == "1"
    if has_alpha and decoder.name in ("vp8", "vp9"):  # FFmpeg's own decoders drop the alpha plane
        decoder = av.CodecContext.create("libvpx-vp9" if decoder.name == "vp9" else "libvpx", "r")
        decoder.color_primaries, decoder.color_trc = stream.color_primaries, stream.color_trc
    return decoder


def _decoded(stream: Any, path: Path, note: Note) -> Iterator[av.VideoFrame]:
    """Yield frames up to the first damage, after which the decoder would only conceal errors."""
    decoder, count, failures, end, intact = _decoder(stream), 0, 0, 0.0, True
    try:
        # Matroska and FLV state only the length of their longest stream, which may be the sound.
        for packet in stream.container.demux(*[] if _container(stream) in _ONE_LENGTH else [stream]):
            if packet.size and (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream is not stream or not packet.size:
                continue
            if packet.is_corrupt and _container(stream) not in _BROADCAST:
                intact = False
                break
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                if count or (failures := failures + 1) > _MAX_FAILURES:
                    raise
                continue
            for frame in frames:
                if frame.is_corrupt and count:
                    note(f"{path} is damaged or truncated after {count} frames; only those are used.")
                    return
                if not frame.is_corrupt:
                    count += 1
                    yield frame
    except av.FFmpegError:
        if not count:
            raise
        intact = False
    try:
        for frame in itertools.takewhile(lambda frame: not frame.is_corrupt, decoder.decode(None)):
            count += 1
            yield frame
    except av.FFmpegError:
        intact = False
    if not count:
        raise UserError(f"{path} holds no frames (it is damaged or truncated); replace or remove it")
    if not intact or end < declared_seconds(stream) - max(_SLACK, 2 / declared_rate(stream)):
        note(f"{path} is truncated or damaged after {count} frames; only those are used.")


def _timed(frames: Iterable[av.VideoFrame], stream: Any) -> Iterator[Timed]:
    """Give frames strictly increasing times. Where a timestamp is missing or jumps, the last interval is repeated."""
    gap, shift, before = 1 / declared_rate(stream), 0.0, None
    tick, longest = stream.time_base, _JUMP if _container(stream) in _BROADCAST else float("inf")
    for frame in frames:
        stamp = frame.pts if _container(stream) != "avi" else frame.dts  # AVI stores no presentation times
        time = None if stamp is None else float(stamp * tick) + shift
        if before is None:
            time = time or 0.0
        elif time is None or -1 < time - before <= 0:
            time = before + gap
        elif not 0 < time - before < longest:
            shift, time = shift + before + gap - time, before + gap
        else:
            gap = min(time - before, 1 / declared_rate(stream))
        before = time
        yield time, frame


def _seek(start: float, origin: float, stream: Any, path: Path, note: Note) -> Iterator[Timed] | None:
    """Seek to the frame at `start` and iterate from it. Returns None if the seek misses that exact frame."""
    stream.container.seek(round((origin + start) / stream.time_base), stream=stream)
    frames = _timed(_decoded(stream, path, note), stream)
    later = itertools.dropwhile(lambda timed: timed[0] - origin < start - 1e-6, frames)
    found = next(later, None)
    return itertools.chain([found], later) if found and found[0] - origin < start + 1e-6 else None


def _pixels(path: Path, display: Display, frame: av.VideoFrame, shrink: int) -> np.ndarray:
    try:
        return display.pixels(frame, shrink)
    except (av.FFmpegError, OSError):
        raise UserError(f"{path} has a colour format that cannot be converted to RGB; export it as BT.709") from None


def clip_frames(path: Path, note: Note, start: float = 0.0, *, seek: bool = True) -> Iterator[LazyFrame]:
    """The frames from the time `start` on."""
    with opened(path) as stream:
        frames = _timed(_decoded(stream, path, note), stream)
        origin, first = next(frames)
        if stream.codec_tag in ("dvh1", "dvhe") and first.color_trc not in (colour.PQ, colour.HLG, colour.BT709):
            raise UserError(f"{path} is Dolby Vision HDR with no HLG or PQ layer; export it as HDR10, HLG or SDR")
        display, shape = Display(first, stream.sample_aspect_ratio), first.width / first.height
        limits.check_frame(path, *display.size)
        rest: Iterator[Timed] | None = itertools.chain([(origin, first)], frames)
        if start and seek and _container(stream) in _INDEXED:
            rest = _seek(start, origin, stream, path, note)
        if rest is None:
            yield from clip_frames(path, note, start, seek=False)
            return
        for count, (time, frame) in enumerate(deinterlaced(rest), 1):
            limits.check_length(path, time - origin, count)
            if not 0.95 < frame.width / frame.height / shape < 1.05:
                raise UserError(f"{path} changes shape at {time - origin:.2f} s; split it there")
            if time - origin > start - 1e-6:
                pixels, stored = partial(_pixels, path, display, frame), (first.height, first.width)
                yield LazyFrame(time - origin, display.size, pixels, stored, display.turned)
