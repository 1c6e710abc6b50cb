"""A folder of unrelated pictures as the input of removal. Each is paired with its mask by name."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from PIL import Image
from torch import Tensor

from lightning_video.core.errors import UserError
from lightning_video.core.files import absolute
from lightning_video.core.option import option
from lightning_video.media import video_out
from lightning_video.media.pictures import frame_files, upright
from lightning_video.methods.removal.masks import MaskFile
from lightning_video.methods.removal.request import Edit, RemovalRequest


def _size(path: Path) -> tuple[int, int] | None:
    try:
        with Image.open(path) as image:
            return upright(image).size
    except OSError:
        return None  # `Edit` reports the error


def _by_stem(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in frame_files(folder):
        if found.setdefault(path.stem, path) != path:
            raise UserError(f"{found[path.stem]} and {path.name} have one name; rename either")
    return found


class ImageSet:
    def __init__(self, source: Path, mask: Path, request: RemovalRequest) -> None:
        pictures = _by_stem(source)
        masks = _by_stem(mask) if mask.is_dir() else dict.fromkeys(pictures, mask)
        if unpaired := [str(p) for stem, p in (pictures | masks).items() if (stem in pictures) != (stem in masks)]:
            names = ", ".join(unpaired[:5]) + ", ..." * (len(unpaired) > 5)
            raise UserError(f"mask: pictures and masks are paired by name, and these have no partner: {names}")
        self.stems = list(pictures)[: request.frames]
        self.edits = [Edit(pictures[s], MaskFile(masks[s], request.invert, request.labels)) for s in self.stems]

    def check_output(self, output: Path) -> None:
        if not video_out.is_folder(output) and len({(edit.height, edit.width) for edit in self.edits}) > 1:
            raise UserError(f"pictures of several sizes cannot go into {output.name}; give a folder")
        video_out.check_output(output)

    def write(self, output: Path, frames: Iterable[Tensor]) -> None:
        self.check_output(output)
        video_out.write_video(
            output,
            frames,
            self.edits[0].fps,
            video_out.Original(names=self.stems, profiles=[edit.profiles[0] for edit in self.edits]),
        )


@option
class ImageRemovalRequest(RemovalRequest):
    @cached_property
    def image_set(self) -> ImageSet | None:
        """The input as separate pictures, if it is a folder whose pictures differ in size or have masks by name."""
        if self.source is None or self.mask is None or not self.source.is_dir():
            return None
        pictures, mask = frame_files(self.source), absolute(self.mask)
        named = mask.is_dir() and {path.stem for path in pictures} & {path.stem for path in frame_files(mask)}
        return ImageSet(self.source, mask, self) if named or len(set(map(_size, pictures))) > 1 else None

    @property
    def edits(self) -> list[Edit]:
        return self.image_set.edits if self.image_set else [self.edit]
