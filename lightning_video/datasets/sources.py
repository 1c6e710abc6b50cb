"""The entries of `data.sources`: their settings, and the samples that each lists."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field

from lightning_video.core.errors import UserError, suggestion
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, Positive, Prefix, explained, option
from lightning_video.datasets.listing import Sample, Scan, Skipped, listed, real
from lightning_video.datasets.mask_files import Masks
from lightning_video.media.pictures import IMAGE_SUFFIXES

_Setting = Annotated[Any, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
Sources = Annotated[dict[str, dict[str, _Setting]], Field(min_length=1)]
Sizes = Count | tuple[Count, Count] | Annotated[list[tuple[Count, Count]], Field(min_length=1)]


@option
class Source:
    path: Location
    weight: Positive | None = None
    repeats: Count | None = None


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir()


@option
class FolderSource(Source):
    """A source of footage. docs/data.md explains each setting."""

    size: Sizes | None = None
    lengths: tuple[Count, ...] | None = None
    shortest: Count | None = None
    stride: Count | None = None
    windows: Count | None = None
    only: Literal["pictures", "clips"] | None = None
    caption_suffix: str | None = None
    prefix: Prefix = ""
    mask_path: Location | None = None

    def _takes(self, path: Path) -> bool:
        return self.only is None or is_picture(path) == (self.only == "pictures")

    def listed(self) -> Scan:
        samples, skipped = listed(absolute(self.path), caption_suffix=self.caption_suffix)
        samples = [each._replace(caption=self.prefix + each.caption) for each in samples if self._takes(each.path)]
        found = Scan(samples, [each for each in skipped if self._takes(each.path)])
        return found if self.mask_path is None else _with_masks_in(absolute(self.mask_path), found)


def _with_masks_in(folder: Path, found: Scan) -> Scan:
    masks, samples = Masks.inside(folder, only_masks=True), list[Sample]()
    skipped = [each for each in found.skipped if not real(each.path).is_relative_to(real(folder))]
    for sample in (each for each in found.samples if not real(each.path).is_relative_to(real(folder))):
        try:
            samples.append(sample._replace(mask=(own := masks.of(sample.path)) or sample.mask))
        except UserError as error:
            skipped.append(Skipped(sample.path, str(error)))
            continue
        if own and sample.mask:
            raise UserError(f"{sample.path} has the masks {sample.mask} and {own}; keep one")
    if not any(sample.mask in masks.owners for sample in samples):
        raise UserError(f"its mask_path '{folder}' holds no mask with a clip's name; give a folder of masks alone")
    return Scan(samples, skipped)


S = TypeVar("S", bound=Source)


def _source(kind: type[S], key: str, given: dict[str, Any]) -> S:
    known = [field.name for field in dataclasses.fields(kind)]
    for name in given.keys() - known:
        raise UserError(f"{key}.{name} is not a setting; {suggestion(name, known)}")
    if given.get("stride") and given.get("windows"):
        raise UserError(f"{key}.stride and .windows both say where samples start; remove one")
    with explained(key, given):
        return kind(**given)


def sources_of(path: str | None, sources: Sources | None, kind: type[S]) -> dict[str, S]:
    """Return each source by the dotted key of its path."""
    if path is None and sources is None:
        raise UserError("data.path is missing; add data.path=<a folder or a manifest>")
    if path is not None and sources is not None:
        raise UserError("data.path and data.sources are both set; move the path into data.sources")
    if path is not None:
        return {"data.path": kind(path=str(absolute(path)))}
    found = {f"data.sources.{n}.path": _source(kind, f"sources.{n}", each) for n, each in (sources or {}).items()}
    if any(each.weight for each in found.values()) and any(each.repeats for each in found.values()):
        raise UserError("data.sources: weight and repeats both set the sources' shares; use one of them throughout")
    return {key: dataclasses.replace(each, path=str(absolute(each.path))) for key, each in found.items()}


def shares_of(sources: Iterable[Source]) -> tuple[list[float], list[int]]:
    """Return the sources' weights, and their repeats if any has some."""
    weights, repeats = zip(*((each.weight or 1.0, each.repeats) for each in sources), strict=True)
    return list(weights), [each or 1 for each in repeats] if any(repeats) else []
