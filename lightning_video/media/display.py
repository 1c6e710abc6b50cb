"""Rendering frames as a player does: deinterlacing, colour, pixel aspect ratio, alpha and rotation."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from lightning_video.media import colour
from lightning_video.media.pictures import over_black

Timed = tuple[float, av.VideoFrame]


class Display:
    """Converts a clip's frames to RGB. The first frame sets the size and rotation; later ones are scaled to match."""

    def __init__(self, first: av.VideoFrame, pixel_shape: Fraction | None) -> None:
        self.stored = first.height, max(round(first.width * (pixel_shape or 1)), 1)
        self._scaler = VideoReformatter()
        a, b, c, d = 1, 0, 0, 1  # a stored (x, y) is shown at (a x + c y, b x + d y)
        if (side := first.side_data.get("DISPLAYMATRIX")) is not None:
            (a, b, _), (c, d, _), _ = np.frombuffer(bytes(side), np.int32).reshape(3, 3).tolist()
        self.transposed = abs(b) > abs(a)
        if self.transposed:
            a, b, c, d = c, d, a, b
        self.steps = -1 if d < 0 else 1, -1 if a < 0 else 1
        self.tilt = math.degrees(math.atan2(b * self.steps[1], abs(a)))  # clockwise, after the quarter turns
        self.size = (self.stored[1], self.stored[0]) if self.transposed else self.stored

    def _rgb(self, frame: av.VideoFrame, shrink: int) -> np.ndarray:
        colour.default_matrix(frame)
        tags, layout = (frame.color_trc, frame.color_primaries), frame.format
        mapped, alpha = colour.needs_mapping(*tags), layout.has_palette or any(c.is_alpha for c in layout.components)
        # Scaling would smear the colour that transparent pixels hide, so those frames shrink last.
        height, width = (side if alpha else math.ceil(side / shrink) for side in self.stored)
        target = ("rgba64le" if alpha else "rgb48le") if mapped else "rgba" if alpha else "rgb24"
        method: Any = (Interpolation.LANCZOS if shrink == 1 else Interpolation.AREA) | Interpolation.FULL_CHR_H_INT
        pixels = self._scaler.reformat(frame, width, height, target, interpolation=method, threads=1).to_ndarray()
        if mapped:
            pixels = np.dstack([colour.to_sdr(pixels[..., :3], *tags), (pixels[..., 3:] // 257).astype(np.uint8)])
        return np.array(over_black(Image.fromarray(pixels)).reduce(shrink)) if alpha else pixels

    def pixels(self, frame: av.VideoFrame, shrink: int) -> np.ndarray:
        return self.turned(self._rgb(frame, shrink))

    def turned(self, pixels: np.ndarray) -> np.ndarray:
        pixels = (pixels.transpose(1, 0, 2) if self.transposed else pixels)[:: self.steps[0], :: self.steps[1]]
        if abs(self.tilt) > 0.05:
            return np.array(Image.fromarray(pixels).rotate(-self.tilt, Image.Resampling.BICUBIC))
        return np.ascontiguousarray(pixels)


def _deinterlacer(frame: av.VideoFrame) -> av.filter.Graph:
    graph = av.filter.Graph()
    source = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1000"
    source += f":colorspace={int(frame.colorspace)}:range={int(frame.color_range)}"
    nodes = ("buffer", source), ("bwdif", "mode=send_frame:deint=interlaced"), ("buffersink", None)
    graph.link_nodes(*(graph.add(*node) for node in nodes)).configure()
    return graph


def deinterlaced(frames: Iterable[Timed]) -> Iterator[Timed]:
    """Deinterlace the frames that are flagged as interlaced, one output for each. The filter lags by one frame."""
    graph, layout, times = None, None, deque[float]()

    def push(frame: av.VideoFrame | None) -> Iterator[Timed]:
        if graph is not None:
            graph.vpush(frame)
            while len(times) > (frame is not None):
                yield times.popleft(), graph.vpull()

    for time, frame in frames:
        if graph is not None and layout != (frame.width, frame.height, frame.format.name):
            yield from push(None)
            graph = None
        if graph is None and frame.interlaced_frame:
            graph, layout = _deinterlacer(frame), (frame.width, frame.height, frame.format.name)
        if graph is None:
            yield time, frame
        else:
            times.append(time)
            yield from push(frame)
    yield from push(None)
