"""Size limits on inputs. Each is far above any normal input, so exceeding one points to a mistake."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from lightning_video.core.errors import UserError

LONGEST_SIDE = 16_384
MOST_PIXELS = 160_000_000  # in a frame
MOST_HOURS = 6
MOST_FRAMES = 2_000_000
MOST_IN_MEMORY = 8 * 2**30  # bytes of a clip that is read whole
LARGEST_MANIFEST = 2 * 2**30  # bytes of a manifest or any other table
MOST_ROWS = 5_000_000
LONGEST_LINE = 16 * 2**20
LARGEST_CAPTION = 2**20
LARGEST_RECIPE = 2**17
MOST_RECIPE_VALUES = 10_000  # after expanding every alias and reference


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
        unit, name = (2**20, "MiB") if most >= 2**20 else (2**10, "KiB")
        raise UserError(f"{path} is too large ({size / unit:.1f} {name}): the limit is {most // unit} {name}; {fix}")


def rows_refusal(path: Path) -> UserError:
    return UserError(f"{path} is too long: the limit is {MOST_ROWS} rows; split it")


def check_table(path: Path, rows: Iterable[object]) -> None:
    """Refuse a table with too many bytes or rows. `rows` is consumed lazily, so the table is never in memory."""
    check_bytes(path, LARGEST_MANIFEST, "split it")
    if path.stat().st_size > MOST_ROWS:  # a smaller file cannot have too many rows
        for _ in itertools.islice(rows, MOST_ROWS, None):
            raise rows_refusal(path)
