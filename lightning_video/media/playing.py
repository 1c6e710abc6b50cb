"""Videos inside HTML, for notebooks and reports."""

import base64
import io
import tempfile
from collections.abc import Iterable
from pathlib import Path

from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from lightning_video.media.video_out import encode

MAX_WIDTH = 1280


def _for_browsers(frame: Tensor) -> Tensor:
    """Pad to even sides, which some browsers need, and enlarge a small frame, whose colours H.264 would blur."""
    height, width, _ = frame.shape
    pixels = frame.movedim(-1, 0)[None].float()
    if width > MAX_WIDTH:
        pixels = F.interpolate(pixels, (max(height * MAX_WIDTH // width, 1), MAX_WIDTH), mode="area")
    elif (zoom := 256 // max(height, width)) > 1:
        pixels = F.interpolate(pixels, scale_factor=zoom)
    pixels = F.pad(pixels, (0, pixels.shape[3] % 2, 0, pixels.shape[2] % 2), mode="replicate")
    return pixels[0].round().byte().movedim(0, -1)


def playable(frames: Iterable[Tensor], fps: float) -> bytes:
    """Encode uint8 `[H, W, 3]` frames as a small MP4 file."""
    with tempfile.TemporaryDirectory() as folder:
        encode(path := Path(folder, "clip.mp4"), map(_for_browsers, frames), fps, crf=22)
        return path.read_bytes()


def picture(frame: Tensor) -> str:
    Image.fromarray(_for_browsers(frame).numpy()).save(jpeg := io.BytesIO(), "JPEG", quality=90)
    return (
        f'<img alt="" style="max-width:100%" src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">'
    )


def player(mp4: bytes, width: int | None = None) -> str:
    size = "" if width is None else f' width="{width}"'
    source = f"data:video/mp4;base64,{base64.b64encode(mp4).decode()}"
    return f'<video controls autoplay loop muted playsinline{size} style="max-width:100%" src="{source}"></video>'
