"""Scoring video files as they are: of any size, length and rate, one at a time."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_video import metrics
from lightning_video.core.errors import UserError
from lightning_video.datasets.file_clip import OVERSAMPLING, printable
from lightning_video.datasets.listing import Sample, Scan, Skipped, listed
from lightning_video.datasets.ranks import progress
from lightning_video.datasets.survey import cropped_size
from lightning_video.media import limits
from lightning_video.media.pictures import LazyFrame, Note
from lightning_video.media.video_in import fitted, lazy_frames
from lightning_video.scoring.base import ClipMetric
from lightning_video.scoring.clips import SSIM_WINDOW
from lightning_video.scoring.drift import ClipDrift
from lightning_video.scoring.features import Features, Judge

_UNCAPTIONED = ("has no caption", "its caption is empty")  # reasons against training on a clip, not against scoring it

log = logging.getLogger(__name__)


class Footage(NamedTuple):
    pixels: Tensor  # [1, 3, T, H, W] in [-1, 1]
    fps: float
    size: tuple[int, int]  # before any shrinking


def videos_in(path: Path) -> Scan:
    """List the videos of a folder, a manifest or one file, with or without captions. None is opened."""
    samples, skipped = listed(path, training=False)
    bare = [item for item in skipped if any(reason in item.reason for reason in _UNCAPTIONED)]
    samples = sorted([*samples, *(Sample(item.path, "") for item in bare)], key=lambda sample: not sample.caption)
    skipped = [item for item in skipped if item not in bare]
    if not samples:
        cause = f" ({printable(skipped[0].path)}: {skipped[0].reason})" if skipped else ""
        raise UserError(f"'{path}' holds no video{cause}; give a folder of videos, a manifest or one video")
    return Scan(samples, skipped)


def name_in(root: Path, path: Path) -> str:
    folder = root if root.is_dir() and root != path else root.parent
    return printable(path.relative_to(folder) if path.is_relative_to(folder) else path)


def _shown(sample: Sample, frames: int | None, note: Note) -> Iterator[LazyFrame]:
    return itertools.islice(itertools.islice(lazy_frames(sample.path, note), *sample.cut or (None,)), frames)


def _pixels(sample: Sample, shown: LazyFrame, side: int | None = None) -> Tensor:
    """Crop a frame to the sample, as `[3, H, W]`, and shrink it so that its short side is at most `side`."""
    height, width = cropped_size(sample, *shown.size)
    scale = max(min(height, width) / (side or math.inf), 1)
    pixels = shown.pixels(max(int(scale / OVERSAMPLING), 1))
    if sample.crop:
        left, right, top, bottom = (round(edge * len(pixels) / shown.size[0]) for edge in sample.crop)
        pixels = pixels[top:bottom, left:right]
    return fitted(pixels, round(height / scale), round(width / scale))


def shrunk(clip: Tensor, side: int) -> Tensor:
    """Resize a clip `[3, T, H, W]` so that its short side is at most `side`."""
    size = [round(each / max(min(clip.shape[2:]) / side, 1)) for each in clip.shape[2:]]
    return F.interpolate(clip, size, mode="bilinear", antialias=True)


def read(sample: Sample, frames: int | None, side: int) -> Footage:
    pictures, times, size = list[Tensor](), [], (0, 0)
    try:
        for shown in _shown(sample, frames, log.warning):
            pictures.append(_pixels(sample, shown, side).half())
            times.append(shown.time)
            size = cropped_size(sample, *shown.size)
            if 2 * len(pictures) * pictures[0].nbytes > limits.MOST_IN_MEMORY:
                raise UserError(f"it is too long to hold in memory; set frames below {len(pictures)}, or lower size")
    except OSError as error:
        raise UserError(f"it cannot be read ({error.strerror}); restore or remove it") from error
    if len(pictures) < 2 or times[-1] <= times[0]:
        raise UserError("it has fewer than 2 frames, so it is no video")
    return Footage(torch.stack(pictures, 1)[None], (len(times) - 1) / (times[-1] - times[0]), size)


def fidelity(sample: Sample, target: Sample, frames: int | None) -> dict[str, float]:
    """Compute PSNR and SSIM, frame by frame at full size."""
    found: dict[str, ClipMetric] = {"psnr": metrics.Psnr(), "ssim": metrics.Ssim()}
    for pair in itertools.zip_longest(*(_shown(each, frames, lambda note: None) for each in (sample, target))):
        if None in pair:
            raise UserError("their lengths differ; set frames to the shorter")
        own, true = (_pixels(*each)[None, :, None] for each in zip((sample, target), pair, strict=True))
        if own.shape != true.shape:
            raise UserError(f"their sizes differ: {list(own.shape[3:])} and {list(true.shape[3:])}")
        if min(own.shape[3:]) < SSIM_WINDOW:
            found.pop("ssim", None)
        for metric in found.values():
            metric.update(own, true)
    return {name: float(metric.compute()) for name, metric in found.items()}


class VideoScores:
    """Gathers the scores of some videos, and of the reference videos that they are compared with.

    Args:
        chunk: Frames in a chunk, for the seams.
        features: For the Fréchet and kernel distances.
        judge: For the similarity to captions.
    """

    def __init__(self, chunk: int | None, features: Features | None, judge: Judge | None) -> None:
        self.chunk, self.features, self.judge = chunk, features, judge
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.values: dict[str, list[dict[str, float]]] = {"": [], "_reference": []}  # of each video
        self.variety = {name + side: metrics.Diversity() for side in self.values for name in ("diversity", "variety")}
        self._latest = torch.zeros(0)  # one video's features, which both distances take
        self.distances = {
            "frechet_distance": metrics.FrechetDistance(lambda video: self._latest),
            "kernel_distance": metrics.KernelDistance(lambda video: self._latest),
        }

    @torch.no_grad()
    def add(self, pixels: Tensor, fps: float, caption: str, reference: bool = False) -> dict[str, float]:
        """Score one video, leaving out the scores that its length or lack of a caption makes undefined."""
        video, side = pixels.to(self.device), "_reference" * reference
        own: dict[str, tuple[ClipMetric, tuple[Any, ...]]] = {
            "motion": (metrics.MotionMagnitude(fps), ()),
            "flicker": (metrics.TemporalFlicker(), ()),
            "saturation": (metrics.ColourSaturation(), ()),
            "sharpness": (metrics.Sharpness(), ()),
        }
        if self.chunk is not None:
            own["seams"] = metrics.ChunkSeams(self.chunk), ()
        if self.judge is not None and caption:
            own["text_similarity"] = metrics.TextSimilarity(self.judge), ([caption],)
        own |= {f"{name}_drift": (ClipDrift(metric), more) for name, (metric, more) in own.items() if name != "seams"}
        values = {name: float(metric.each(video, *more)) for name, (metric, more) in own.items()}
        self.values[side].append({name: value for name, value in values.items() if math.isfinite(value)})
        self.variety["variety" + side].update(video)
        if caption:
            self.variety["diversity" + side].update(video, [caption])
        if self.features is not None:
            self._latest = self.features(video)
            for distance in self.distances.values():
                distance.update(video, real=reference)
        return self.values[side][-1]

    def add_files(
        self, samples: Iterable[Sample], frames: int | None, side: int, skipped: list[Skipped], reference: bool = False
    ) -> Iterator[tuple[Sample, dict[str, Any]]]:
        """Yield each readable file with its properties and scores. Append the others to `skipped`."""
        for sample in progress(samples, "Scoring references" if reference else "Scoring videos"):
            try:
                pixels, fps, (height, width) = read(sample, frames, side)
            except UserError as error:
                skipped.append(Skipped(sample.path, str(error)))
                continue
            facts = {"frames": pixels.shape[2], "height": height, "width": width, "fps": round(fps, 3)}
            yield sample, facts | self.add(pixels, fps, sample.caption, reference)

    def summary(self) -> dict[str, float]:
        """Return each score's mean over the videos that have it, and the scores of the whole sets."""
        scores = {}
        for side, rows in self.values.items():
            for name in dict.fromkeys(name for row in rows for name in row):
                values = [row[name] for row in rows if name in row]
                scores[name + side] = sum(values) / len(values)
        scores |= {name: float(metric.compute()) for name, metric in self.variety.items() if metric.update_called}
        if self.features is not None:
            try:
                scores |= {name: float(metric.compute()) for name, metric in self.distances.items()}
            except UserError as error:
                log.warning("The distances are left out: %s", error)
        return {name: value for name, value in scores.items() if math.isfinite(value)}
