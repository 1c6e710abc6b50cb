"""Reading masks from a picture, a folder of pictures or a video. True marks the hole."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from PIL import Image, ImageSequence
from torch import Tensor

from lightning_video.core.errors import UserError
from lightning_video.media.decoding import THIS_FILE_ONLY
from lightning_video.media.pictures import frame_files, upright
from lightning_video.media.video_in import IMAGE_SUFFIXES, iter_frames
from lightning_video.methods.removal.paste import resized_mask

SUSPECT_COVERAGE = 0.9

log = logging.getLogger(__name__)


class _Layers(NamedTuple):
    """The channels of one mask frame, any of which may turn out to mark the hole."""

    level: np.ndarray  # the largest channel
    scale: float = 255  # the level of white
    lossless: bool = False
    alpha: np.ndarray | None = None
    entry: np.ndarray | None = None  # the palette index, if the palette has colours


class _Summary(NamedTuple):
    frames: int
    size: tuple[int, ...]
    by_alpha: bool
    zero_one: bool
    blank: bool  # all black or all white


def _layers(image: Image.Image, lossless: bool, indexed: bool) -> _Layers:
    if image.mode.startswith(("I", "F")):
        return _Layers(np.asarray(image), 1.0 if image.mode == "F" else 65535, lossless)
    rgba, index = np.asarray(image.convert("RGBA")), None
    if indexed and image.mode == "P" and np.ptp(np.reshape(image.getpalette() or [], (-1, 3)), axis=1).any():
        index = np.asarray(image)
    return _Layers(rgba[..., :3].max(-1), 255, lossless, rgba[..., 3] if image.has_transparency_data else None, index)


def _picture(path: Path) -> Iterator[_Layers]:
    try:
        with path.open("rb") as file:
            lossy_webp = b"VP8 " in file.read(64)
            with Image.open(file) as image:
                lossless = image.format not in ("JPEG", "MPO") and not lossy_webp
                indexed = not (image.format == "GIF" and getattr(image, "is_animated", False))  # palettes may change
                for frame in [image] if image.format == "MPO" else ImageSequence.Iterator(image):
                    yield _layers(upright(frame), lossless, indexed)
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} cannot be read as a picture ({error}); replace or remove it") from error


def _alphas(path: Path) -> Iterator[np.ndarray]:
    """Yield a video's alpha planes, if any. `iter_frames` composites over black, which would lose a black matte."""
    with (
        path.open("rb") as file,
        av.open(file, "r", container_options=THIS_FILE_ONLY, metadata_errors="ignore") as clip,
    ):
        stream = clip.streams.best("video")
        decoder: Any = stream and stream.codec_context
        if stream and {key.lower(): value for key, value in stream.metadata.items()}.get("alpha_mode") == "1":
            decoder = av.CodecContext.create("libvpx-vp9" if decoder.name == "vp9" else "libvpx", "r")
        for frame in (frame for packet in clip.demux(stream) for frame in decoder.decode(packet)):
            if not any(component.is_alpha for component in frame.format.components):
                return
            yield np.rot90(frame.to_ndarray(format="rgba")[..., 3], round(frame.rotation / 90))


def _clip(path: Path) -> Iterator[_Layers]:
    alphas = _alphas(path)
    for _, pixels in iter_frames(path):
        try:
            alpha = next(alphas, None)
        except av.FFmpegError as error:
            raise UserError(f"{path} cannot be decoded ({error.strerror}); replace it") from error
        if alpha is not None and alpha.shape != pixels.shape[:2]:  # its pixels are not square
            alpha = np.asarray(Image.fromarray(alpha).resize(pixels.shape[1::-1]))
        yield _Layers(pixels.max(-1), alpha=alpha)


def _same_aspect(size: Sequence[int], other: Sequence[int]) -> bool:
    """Whether two sizes have the same aspect ratio, up to rounding."""
    (h, w), (rows, columns) = sorted([tuple(size), tuple(other)])
    return (h == rows) == (w == columns) and 2 * abs(h * columns - w * rows) <= rows + columns


class MaskFile:
    """Streams masks frame by frame. Which channel marks the hole is decided once, from all the frames.

    Args:
        invert: The hole is what is black, or erased.
        labels: The palette indices or grey levels that make the hole.
    """

    def __init__(self, path: str | Path, invert: bool = False, labels: Sequence[int] | None = None) -> None:
        self.path, self.invert, self.labels = Path(path), invert, labels

    def _read(self) -> Iterator[_Layers]:
        if not self.path.exists():
            raise UserError(f"{self.path} does not exist; give a picture, a folder of pictures or a video")
        if self.path.is_dir():
            return itertools.chain.from_iterable(map(_picture, frame_files(self.path)))
        if self.path.suffix.lower() in IMAGE_SUFFIXES | {".gif"}:
            return _picture(self.path)
        return _clip(self.path)

    @cached_property
    def _summary(self) -> _Summary:
        count, size, lossless = 0, None, True
        levels: set[float] = set()  # the lowest and highest of each frame
        shares: set[float] = set()  # the same, as shares of white
        alphas: set[int] = set()
        for count, frame in enumerate(self._read(), 1):
            if (size := size or frame.level.shape) != frame.level.shape:
                raise UserError(
                    f"{self.path} begins at {size[1]}x{size[0]}, but its mask {count} is "
                    f"{frame.level.shape[1]}x{frame.level.shape[0]}; give all of them one size"
                )
            extremes = {float(frame.level.min()), float(frame.level.max())}
            levels |= extremes
            shares |= {level / frame.scale for level in extremes}
            alphas |= set() if frame.alpha is None else {int(frame.alpha.min()), int(frame.alpha.max())}
            lossless &= frame.lossless
        if size is None:
            raise UserError(f"{self.path} holds no pictures; give a picture, a folder of pictures or a video")
        if self.labels is not None and not lossless:
            raise UserError(f"{self.path} is a JPEG or a video, whose levels are not exact; use PNG, or no labels")
        by_alpha = len(alphas) > 1
        return _Summary(count, size, by_alpha, lossless and levels == {0, 1}, not by_alpha and shares in ({0}, {1}))

    def __len__(self) -> int:
        return self._summary.frames

    @property
    def is_still(self) -> bool:
        """Whether this is a single picture, which applies to every frame."""
        return len(self) == 1 and self.path.is_file()

    def _marked(self, frame: _Layers) -> np.ndarray:
        if self.labels is not None:
            return np.isin(frame.level if frame.entry is None else frame.entry, self.labels)
        if self._summary.by_alpha and frame.alpha is not None:
            return frame.alpha >= 128
        if frame.entry is not None:
            return frame.entry != 0
        return frame.level >= (0.5 if self._summary.zero_one else frame.scale / 2)

    def __iter__(self) -> Iterator[Tensor]:
        """Yield each frame's mask `[H, W]`, at its stored size."""
        return (torch.from_numpy(self._marked(frame) != self.invert) for frame in self._read())

    def check(self, report: bool = True) -> Tensor:
        """Refuse a file whose marks would be lost, and warn if it seems inverted. Returns the union of its holes."""
        union, coverage, suspects = torch.zeros(self._summary.size, dtype=torch.bool), 0.0, []
        for index, mask in enumerate(self):
            union |= mask
            coverage += (share := int(mask.sum()) / mask.numel()) / len(self)
            if (covers_border := bool(mask[[0, -1]].all() and mask[:, [0, -1]].all())) or share > SUSPECT_COVERAGE:
                suspects.append((index, share, covers_border))
        if not self._summary.blank and (not union.any() or (self.invert and coverage > 1 - 1e-9)):
            if self.labels is not None:
                raise UserError(f"{self.path} has no pixel with labels={list(self.labels)}; name labels that it has")
            raise UserError(
                f"{self.path} is not blank, but none of it differs enough to mark a hole; paint the hole white on "
                "black, or name its grey levels with labels=[...]"
            )
        if report and not union.any():
            log.warning("%s is blank, so it marks nothing to remove.", self.path)
        elif report:
            log.info("%s marks %.1f%% of the picture as the hole.", self.path, 100 * coverage)
        if suspects:
            index, share, covers_border = suspects[0]
            fix = f"set invert={str(not self.invert).lower()}" if report and len(suspects) == len(self) else "invert it"
            more = f", and {len(suspects) - 1} more are like it" * (1 < len(suspects) < len(self))
            log.warning(
                "%s marks %.0f%% of the picture as the hole%s%s. If that is the part to keep, %s.",
                self.path if len(suspects) == len(self) else self._name_of(index),
                *(100 * share, ", with its whole border" * covers_border, more, fix),
            )
        return union

    def _name_of(self, index: int) -> str:
        files = frame_files(self.path) if self.path.is_dir() else []
        return str(files[index]) if len(files) == len(self) else f"Mask {index + 1} of {self.path}"

    def check_fit(self, height: int, width: int, frames: int, source: Path) -> None:
        """Refuse masks whose aspect ratio, number or names do not match the frames of `source`."""
        if not _same_aspect(self._summary.size, (height, width)):
            rows, columns = self._summary.size
            raise UserError(
                f"{self.path} is {columns}x{rows}, but {source} is {width}x{height}; give a mask of the same shape"
            )
        unpaired = self._unpaired(source)
        if len(self) != frames and not self.is_still:
            raise UserError(
                f"{self.path} has {len(self)} masks, but {source} has {frames} frames{unpaired}; give a mask for each "
                "frame, or one picture for all"
            )
        if unpaired:
            raise UserError(f"{self.path} and {source} name their frames differently{unpaired}; rename them to match")

    def _unpaired(self, source: Path) -> str:
        """Describe the unpaired files. Folders are paired by name if they share any name, and otherwise by order."""
        if not (self.path.is_dir() and source.is_dir()):
            return ""
        masks, frames = ({path.stem: path for path in frame_files(folder)} for folder in (self.path, source))
        unpaired = [path for stem, path in (frames | masks).items() if (stem in masks) != (stem in frames)]
        if not unpaired or not masks.keys() & frames.keys():
            return ""
        names = ", ".join(f"{path.parent.name}/{path.name}" for path in unpaired[:5]) + ", ..." * (len(unpaired) > 5)
        return f" (without a partner: {names})"

    def fitted(self, height: int, width: int) -> Iterator[Tensor]:
        """Yield each frame's mask, resized to `[height, width]`. A single picture repeats endlessly."""
        masks = (resized_mask(mask[None], height, width)[0] for mask in self)
        return itertools.repeat(next(masks)) if self.is_still else masks


def read_mask(path: str | Path, *, invert: bool = False, labels: Sequence[int] | None = None) -> Tensor:
    """A picture, a folder of pictures or a video as bool `[T, H, W]`, true in the hole.

    The hole is what is opaque if alpha varies, else what is not index 0 of a coloured palette, else what is bright.

    Args:
        invert: Swap the hole and the rest.
        labels: The palette indices or grey levels that make the hole.
    """
    file = MaskFile(path, invert, labels)
    file.check()
    return torch.stack(list(file))
