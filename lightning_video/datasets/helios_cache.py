"""The latents and prompts that Helios's own scripts cached. They are read in place, a slice at a time."""

import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, cast

import torch
from torch import Tensor

from lightning_video.core.batches import ClipFormat, DataSpec, Encoding
from lightning_video.core.errors import UserError, about
from lightning_video.core.option import Count, Location, Positive, Whole, described
from lightning_video.core.pickles import read_pickle
from lightning_video.datasets.cache import Clip, Entry
from lightning_video.datasets.changes import Line, digest
from lightning_video.datasets.clips import ClipData, Item, Span
from lightning_video.datasets.ranks import Ranks, progress
from lightning_video.datasets.run_split import Share, run_split
from lightning_video.datasets.sources import Source, Sources, shares_of, sources_of
from lightning_video.media.video_in import is_clutter

_NAME = re.compile(r"(?P<id>.+)_(?P<frames>\d+)_(?P<height>\d+)_(?P<width>\d+)")
_SMALLER = {"mid": 2, "low": 4}  # subfolders, and what the sides of their clips are divided by
_INDEX = 4096  # bytes at the end of a file, in which its archive lists the checksums of its parts

log = logging.getLogger(__name__)


def pickles_in(folder: Path) -> list[Path]:
    if not (files := sorted(path for path in folder.glob("*.pt") if not is_clutter(path))):
        raise UserError(f"'{folder}' holds no .pt file; give the folder that Helios's script wrote them to")
    return files


def signature(path: Path) -> str:
    """A cheap fingerprint: the file's size and the checksums at the end of its archive."""
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _INDEX, 0))
            return digest((size, file.read()))
    except OSError:  # it is reported when it is read
        return ""


class Pickled(NamedTuple):
    """A tensor in a `.pt` file, with the interface of a cache `Entry`."""

    path: Path
    name: str
    length: int
    shape: tuple[int, ...]

    def read(self, index: Any = slice(None)) -> Tensor:
        value = read_pickle(self.path, self.name)[self.name]
        return torch.as_tensor(value.reshape(self.shape)[index]).to(torch.float32, copy=True)


class Captioned(NamedTuple):
    name: str
    caption: str
    key: str

    def captioned(self, caption: str) -> Self:
        return self._replace(caption=caption)


def embedding_of(path: Path, file: dict[str, Any], encoding: Encoding) -> Entry:
    shape = tuple(file["prompt_embed"].shape[-2:])
    if shape != (encoding.text.length, encoding.text.width):
        raise UserError(
            f"its prompt has {shape[0]} tokens of width {shape[1]}, and text gives {encoding.text.length} of "
            f"{encoding.text.width}; set text.length and text.weights to those that it was encoded with"
        )
    return cast(Entry, Pickled(path, "prompt_embed", shape[0], shape))


class HeliosCache(ClipData):
    """Folders of `<id>_<frames>_<height>_<width>.pt`. The codec must be the one that encoded them.

    Args:
        path: One such folder.
        validation: The share of chunks that is held out.
        sources: In place of `path`, several by name, each `{"path": ..., "weight": ...}`.
        size: Keep only this (height, width).
        smaller: Of the subfolders `mid` and `low`, those whose half and quarter sizes are also trained, as targets
            with the full-size history.
        fps: The frame rate of the clips, which the files do not record.
        least_frames: Shorter clips are left out, as Helios does.
    """

    @described
    def __init__(
        self,
        path: Location | None = None,
        *,
        sources: Sources | None = None,
        size: tuple[Count, Count] | None = None,
        smaller: tuple[Literal["mid", "low"], ...] = (),
        fps: Positive = 24.0,
        least_frames: Whole = 121,
        validation: Share = 0.1,
        batch_size: Count = 1,
        validation_batch_size: Count = 1,
        workers: Whole = 0,
        cache: Location | None = None,
    ) -> None:
        super().__init__(batch_size, validation_batch_size, workers, cache)
        found = sources_of(path, sources, Source)
        self.sources = {key: Path(each.path) for key, each in found.items()}
        self.weights, self.repeats = shares_of(found.values())
        self.smaller = smaller
        self.size, self.fps, self.least_frames, self.validation = size, fps, least_frames, validation

    @cached_property
    def _files(self) -> list[tuple[int, Path, re.Match[str]]]:
        files = []
        for source, (key, folder) in enumerate(self.sources.items()):
            with about(key):
                named = [(source, path, _NAME.fullmatch(path.stem)) for path in pickles_in(folder)]
            kept = [
                (source, path, name)
                for source, path, name in named
                if name and int(name["frames"]) >= self.least_frames and self.size in (None, _size(name))
            ]
            rule = f"named <id>_<frames>_<height>_<width>.pt, with data.least_frames={self.least_frames} or more"
            rule += f", at data.size={list(self.size)}" if self.size else ""
            if not kept:
                raise UserError(f"{key}: no file in '{folder}' is {rule}; change those settings")
            if len(kept) < len(named):
                left_out = len(named) - len(kept)
                log.warning("%d of the %d files in %s are left out, as not %s.", left_out, len(named), folder, rule)
            files += kept
        return files

    def sizes(self) -> list[tuple[int, int]]:
        return [size for size, _ in Counter(_size(name) for *_, name in self._files).most_common()]

    def check(self) -> ClipFormat:
        for folder, (height, width) in itertools.product(self.smaller, self.sizes()):
            self.check_smaller(height // _SMALLER[folder], width // _SMALLER[folder])
            if not any((root / folder).is_dir() for root in self.sources.values()):
                raise UserError(f"data.smaller names {folder}, and there is no such subfolder; remove it")
        return ClipFormat(*self.sizes()[0], self.fps)

    def inventory(self) -> Iterator[Line]:
        return (Line.of(path.name, (source, signature(path))) for source, path, _ in self._files)

    def recalled(self, clip: Clip) -> None:
        """Return None, since these files are not in our cache."""

    def _latents(self, path: Path, file: dict[str, Any], size: tuple[int, int], encoding: Encoding) -> Entry:
        shape, codec = tuple(file["vae_latent"].shape), encoding.codec
        if shape[:2] == (codec.channels, encoding.window.chunk) and len(shape) == 4:  # a whole clip of one chunk
            shape = (1, *shape)
        if len(shape) != 5:
            raise UserError("it was encoded as one clip, not chunk by chunk; encode it for history training")
        if shape[1:] != (needed := (codec.channels, encoding.window.chunk, *(side // codec.stride for side in size))):
            raise UserError(
                f"its chunks are {list(shape[1:])}, not {list(needed)}; set codec and regime.window.chunk to match"
            )
        return cast(Entry, Pickled(path, "vae_latent", shape[0], shape))

    def _smaller(self, item: Item, path: Path, name: re.Match[str], encoding: Encoding) -> list[Item]:
        items = []
        for folder in self.smaller:
            height, width = (side // _SMALLER[folder] for side in _size(name))
            if (small := path.parent / folder / f"{name['id']}_{name['frames']}_{height}_{width}.pt").exists():
                target = self._latents(small, read_pickle(small, "vae_latent"), (height, width), encoding)
                items.append(item._replace(target=target))
        return items

    def fill(self, needs: DataSpec, ranks: Ranks) -> dict[str, Entry]:
        if needs.pictures and needs.pictures.required:
            raise UserError("data: Helios's cache holds no pictures for an image-to-video model; use data=folder")
        if (encoding := needs.encoding) is None:
            raise UserError("data: these files hold latents, and this experiment trains on pixels; use data=folder")
        if self.smaller and not needs.allows_short_clips:
            raise UserError("data.smaller is for the history and pyramid experiments; remove it")
        encoding.ready(ranks.device)
        self.needs = needs
        items, texts, smaller, skipped = [], {}, [], []
        for source, path, name in progress(self._files, "Reading latents"):
            try:
                file = read_pickle(path, "vae_latent", "prompt_embed", "prompt_raw")
                entry, text = self._latents(path, file, _size(name), encoding), embedding_of(path, file, encoding)
            except UserError as error:
                skipped.append(f"{path}: {error}")
                log.warning("Skipped %s", skipped[-1])
                continue
            clip = cast(Clip, Captioned(str(path), str(file["prompt_raw"]), path.name))
            texts[clip.caption] = text
            spans = tuple(Span(name["id"], n, n + 1) for n in range(entry.length))  # one video, at any size or length
            items.append(Item(clip, entry, range(entry.length), source, spans=spans))
            smaller += self._smaller(items[-1], path, name, encoding)
        if not items:
            raise UserError(f"data.path: no clip can be used. {skipped[0]}")
        self.splits = run_split(self, items + smaller, self.validation)
        earlier = [item for item in self.splits.validation if item.clip.caption not in texts]
        return texts | self._texts(earlier, encoding, ranks)


def _size(name: re.Match[str]) -> tuple[int, int]:
    return int(name["height"]), int(name["width"])
