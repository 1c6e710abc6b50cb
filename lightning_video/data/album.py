"""A folder of pictures of several sizes as the input of removal. Each is paired with its mask by name."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from PIL import Image, ImageOps
from torch import Tensor

from lightning_video.core import video_out
from lightning_video.core.errors import UserError
from lightning_video.core.files import absolute
from lightning_video.core.option import option
from lightning_video.data.edit import Edit, RemovalRequest
from lightning_video.data.masks import MaskFile, pictures_in


def _size(path: Path) -> tuple[int, int] | None:
    try:
        with Image.open(path) as image:
            return (ImageOps.exif_transpose(image) if image.getexif() else image).size
    except OSError:
        return None  # `Edit` says why


def _by_stem(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in pictures_in(folder):
        if found.setdefault(path.stem, path) != path:
            raise UserError(f"{found[path.stem]} and {path.name} have one name; rename either")
    return found


class Album:
    def __init__(self, source: Path, mask: Path, request: RemovalRequest) -> None:
        pictures = _by_stem(source)
        masks = _by_stem(mask) if mask.is_dir() else dict.fromkeys(pictures, mask)
        if alone := [str(path) for stem, path in (pictures | masks).items() if (stem in pictures) != (stem in masks)]:
            names = ", ".join(alone[:5]) + ", ..." * (len(alone) > 5)
            raise UserError(f"mask: pictures and masks are paired by name, and these have no partner: {names}")
        self.stems = list(pictures)[: request.frames]
        self.edits = [Edit(pictures[s], MaskFile(masks[s], request.invert, request.labels)) for s in self.stems]

    def check_output(self, output: Path) -> None:
        if not video_out.is_folder(output):
            raise UserError(f"pictures of several sizes cannot go into {output.name}; give a folder")
        video_out.check_output(output)

    def write(self, output: Path, frames: Iterable[Tensor]) -> None:
        self.check_output(output)
        video_out.write_video(output, frames, self.edits[0].fps, video_out.Original(names=self.stems))


@option
class AlbumRequest(RemovalRequest):
    @cached_property
    def album(self) -> Album | None:
        """None unless the input is a folder whose pictures differ in size."""
        if self.source is None or self.mask is None or not self.source.is_dir():
            return None
        sizes = {_size(path) for path in pictures_in(self.source)}
        return Album(self.source, absolute(self.mask), self) if len(sizes) > 1 else None

    @property
    def edits(self) -> list[Edit]:
        return self.album.edits if self.album else [self.edit]
