"""How large the footage may be. Each limit is far above what people bring, so passing one points to a mistake."""

from pathlib import Path

from lightning_video.core.errors import UserError

LONGEST_SIDE = 16_384
MOST_PIXELS = 160_000_000  # in a frame
MOST_HOURS = 6
MOST_FRAMES = 2_000_000
MOST_IN_MEMORY = 8 * 2**30  # bytes of a clip that is read whole
LARGEST_MANIFEST = 2 * 2**30
MOST_ROWS = 5_000_000
LARGEST_CAPTION = 2**20


def frame_refusal(path: Path, size: str) -> UserError:
    return UserError(
        f"{path} is too large ({size}): the limit is {LONGEST_SIDE} pixels a side and "
        f"{MOST_PIXELS // 10**6} megapixels; scale it down"
    )


def check_frame(path: Path, height: int, width: int) -> None:
    if max(height, width) > LONGEST_SIDE or height * width > MOST_PIXELS:
        raise frame_refusal(path, f"{width} wide and {height} high")


def check_length(path: Path, seconds: float, frames: int) -> None:
    if seconds > 3600 * MOST_HOURS or frames > MOST_FRAMES:
        length = f"{frames} frames" if frames > MOST_FRAMES else f"{seconds / 3600:.1f} hours"
        raise UserError(
            f"{path} is too long ({length}): the limit is {MOST_HOURS} hours and {MOST_FRAMES} frames; split it"
        )


def check_bytes(path: Path, most: int, fix: str) -> None:
    if (size := path.stat().st_size) > most:
        raise UserError(f"{path} is too large ({size / 2**20:.1f} MiB): the limit is {most // 2**20} MiB; {fix}")
