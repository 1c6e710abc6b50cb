"""Copying a video's audio to a new file, interleaved with the frames as they are written."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av

from lightning_video.core.errors import UserError
from lightning_video.media.decoding import THIS_FILE_ONLY

_FOR_MP4 = {"aac", "mp3", "ac3", "eac3", "alac"}  # what players expect there; FFmpeg would accept more

_LAYOUTS = {1: "mono", 2: "stereo", 4: "quad", 6: "5.1", 8: "7.1"}  # layouts that AAC and Opus both support

log = logging.getLogger(__name__)


def _fits(codec: str, output: Any) -> bool:
    kind = output.format.name
    if kind in ("mp4", "mov"):
        return codec in _FOR_MP4 or (kind == "mov" and codec.startswith(("pcm_s16", "pcm_s24")))
    return codec in output.supported_codecs


def _first_frame_time(source: Any) -> float:
    pictures = [s for s in source.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
    return float((pictures[0].start_time or 0) * pictures[0].time_base)


class Sound:
    """Copies every audio track packet by packet, or re-encodes it if the output cannot hold its codec."""

    def __init__(self, source: Any, output: Any) -> None:
        self.output, self.tracks, self.encoded = output, {}, set()
        self.packets: Iterator[Any] = iter(())
        for track in source.streams.audio if source else ():
            if track.codec_context is None:
                log.warning("Sound track %d is in a format that cannot be read, and is left out.", track.index)
                continue
            codec = track.codec_context.codec.canonical_name
            if _fits(codec, output):
                self.tracks[track] = output.add_stream_from_template(track)
            else:
                new = "libopus" if output.format.name == "webm" else "aac"
                log.info("This kind of file cannot hold %s sound, so it is encoded again with %s.", codec, new)
                if (layout := _LAYOUTS.get(track.channels)) is None:
                    log.warning("The %d channels of sound track %d are mixed down to two.", track.channels, track.index)
                self.tracks[track] = output.add_stream(new, rate=48000, layout=layout or "stereo")
                self.encoded.add(track)
            self.tracks[track].metadata.update({k: v for k, v in track.metadata.items() if k in ("language", "title")})
        if self.tracks:
            self.start = _first_frame_time(source)
            self.packets = (p for p in source.demux(*self.tracks) if p.size and not p.is_corrupt)
        self.next = next(self.packets, None)

    def _write(self, packet: Any) -> None:
        if packet.pts is not None:
            packet.pts = packet.dts = packet.pts - round(self.start / packet.time_base)
        track = self.tracks[packet.stream]
        if packet.stream in self.encoded:
            for frame in packet.decode():
                self.output.mux(track.encode(frame))
        else:
            packet.stream = track
            self.output.mux(packet)

    def copy_until(self, seconds: float) -> None:
        while self.next is not None and (self.next.pts or 0) * self.next.time_base - self.start < seconds:
            try:
                self._write(self.next)
            except av.InvalidDataError as error:
                raise UserError(
                    f"input: its sound is damaged ({error.strerror}); write to a .mkv or a folder"
                ) from error
            self.next = next(self.packets, None)

    def finish(self, whole: bool) -> None:
        if whole:
            self.copy_until(float("inf"))
        for track in self.encoded:
            self.output.mux(self.tracks[track].encode())


@contextmanager
def sound_of(path: Path | None, output: Any) -> Iterator[Sound]:
    """Open the audio of `path` for copying to `output`. Without a path, nothing is copied."""
    if path is None:
        yield Sound(None, output)
        return
    with (
        path.open("rb") as file,
        av.open(file, "r", container_options=THIS_FILE_ONLY, metadata_errors="ignore") as source,
    ):
        yield Sound(source, output)
