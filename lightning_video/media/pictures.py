"""Stills, animated pictures and frame folders, through Pillow."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms

from lightning_video.core.errors import UserError
from lightning_video.media import colour, limits

IMAGE_SUFFIXES = frozenset(
    {".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".jp2", ".tga"}
    | {".ppm", ".pgm", ".heic", ".heif", ".hif"}
)
DEFAULT_FPS = 16.0  # the rate given to pictures, which have none
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM", "TGA")
_ANIMATED = ("PNG", "WEBP", "AVIF", "GIF")  # a JPEG's further pictures are depth and gain maps, and a TIFF's, pages
_CLUTTER = {"__macosx", "$recycle.bin", "system volume information", "@eadir", "lost+found", "thumbs.db", "desktop.ini"}

_ORIENTATIONS: dict[Any, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener()

Note = Callable[[str], None]  # a callback for warnings about a file that can still be read


class LazyFrame(NamedTuple):
    """A frame whose pixels are converted only on request."""

    time: float  # seconds from the first frame
    size: tuple[int, int]  # height and width, as displayed
    pixels: Callable[[int], np.ndarray]  # shrink factor -> uint8 [H, W, 3]
    stored: tuple[int, int]  # height and width in the file, before it is turned and its pixels are made square
    turned: Callable[[np.ndarray], np.ndarray]  # turns other pixels as the file's own are turned for display


def is_clutter(path: Path) -> bool:
    """Whether an operating system or an office program, not the user, put this here."""
    return path.name.startswith((".", "~$")) or path.name.lower() in _CLUTTER


def natural_order(path: Path) -> list[Any]:
    return [int(part) if index % 2 else part.lower() for index, part in enumerate(re.split(r"(\d+)", str(path)))]


def frame_files(folder: Path) -> list[Path]:
    files = [path for path in folder.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES and not is_clutter(path)]
    return sorted(sorted(files), key=natural_order)


def over_black(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA")).convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale 16-bit and float greyscale to 8 bits. Pillow's own conversion would clip them to white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    top = 65535 if image.mode != "F" else 1 if values.max() < 2 else 255
    return Image.fromarray((values * (255 / top) + 0.5).clip(0, 255).astype(np.uint8))


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if not profile:
        return image
    with suppress(ImageCms.PyCMSError, OSError):  # like viewers, ignore a damaged or mismatched profile
        colours = image if image.mode in ("CMYK", "L") else image.convert("RGB")
        source, screen = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(colours, source, screen, outputMode="RGB")
        assert converted is not None
        if image.has_transparency_data:
            converted.putalpha(image.convert("RGBA").getchannel("A"))
        return converted
    return image


def upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. Pillow's own `exif_transpose` fails if any other tag has the wrong type."""
    turn = _ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation))
    return image if turn is None else image.transpose(turn)


def _displayed(image: Image.Image, shrink: int) -> np.ndarray:
    return np.array(over_black(_in_srgb(_eight_bit(upright(image)), image.info.get("icc_profile"))).reduce(shrink))


def _by_colour_tags(image: Image.Image, file: Path) -> Image.Image:
    """Convert a HEIC photo that states HDR or a wide gamut as video does, from all its bits."""
    stated = image.info.get("nclx_profile") or {}
    tags = stated.get("transfer_characteristics", colour.BT709), stated.get("color_primaries", colour.BT709)
    if not colour.needs_mapping(*tags) or (image.info.get("icc_profile") and tags[0] not in (colour.PQ, colour.HLG)):
        return image
    codes = np.atleast_3d(np.asarray(pillow_heif.open_heif(file, convert_hdr_to_8bit=False)))
    codes = codes * np.uint16(257) if codes.dtype == np.uint8 else codes
    mapped = Image.fromarray(colour.to_sdr(codes[..., [0, 1, 2] if codes.shape[2] > 2 else [0, 0, 0]], *tags))
    if image.has_transparency_data:
        mapped.putalpha(image.getchannel("A"))
    return mapped


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            limits.check_frame(file, image.height, image.width)
            yield _by_colour_tags(image, file)
    except UserError:
        raise
    except Image.DecompressionBombError as error:
        raise limits.frame_refusal(file, "by its header") from error
    except (OSError, EOFError, SyntaxError, ValueError, RuntimeError) as error:  # each decoder raises a different one
        cause = "it is empty" if file.exists() and not file.stat().st_size else f"damaged or truncated: {error}"
        raise UserError(f"{file} cannot be read as a picture ({cause}); replace or remove it") from error


def _turned(orientation: Any, pixels: np.ndarray) -> np.ndarray:
    turn = _ORIENTATIONS.get(orientation)
    return pixels if turn is None else np.array(Image.fromarray(pixels).transpose(turn))


def _lazy_frame(image: Image.Image, time: float) -> LazyFrame:
    image.load()
    orientation, stored = image.getexif().get(ExifTags.Base.Orientation), (image.height, image.width)
    size = image.size if orientation in (5, 6, 7, 8) else stored
    return LazyFrame(time, size, partial(_displayed, image.copy()), stored, partial(_turned, orientation))


def picture_frames(path: Path) -> Iterator[LazyFrame]:
    """Yield a still's one frame, or one loop of an animation."""
    with _opened(path) as image:
        count, time = getattr(image, "n_frames", 1) if image.format in _ANIMATED else 1, 0.0
        poster = count > 1 and bool(image.info.get("default_image"))  # an APNG's poster is not in its animation
        for index in range(poster, count):
            if count > 1:  # a HEIC file opens at its main picture, which need not be the first
                image.seek(index)
            yield _lazy_frame(image, time)
            delay = image.info.get("duration") or 0
            time += (delay if delay > 10 else 100) / 1000  # browsers play very short delays as 100 ms


def folder_frames(folder: Path, first: int = 0) -> Iterator[LazyFrame]:
    files, size = frame_files(folder), None
    limits.check_length(folder, 0, len(files))
    for index, file in enumerate(files[first:], first):
        with _opened(file) as image:
            shown = _lazy_frame(image, index / DEFAULT_FPS)
        if size not in (None, shown.size):
            raise UserError(f"{folder} changes size at {file.name}; give all its frames one size")
        size = shown.size
        yield shown


def profile_of(file: Path) -> bytes | None:
    """The ICC profile of an RGB still, which an edit can keep instead of converting the colours."""
    with _opened(file) as image:
        still = image.format not in _ANIMATED or getattr(image, "n_frames", 1) == 1
        return image.info.get("icc_profile") if still and image.mode in ("RGB", "RGBA") else None


def unconverted(file: Path) -> np.ndarray:
    with _opened(file) as image:
        image.load()
        return np.array(over_black(upright(image)))
