"""Clips with the detail of real footage: a cut-out that moves over a photograph or a procedural texture.

The photographs come with scikit-image. All are CC0 or in the public domain, and the README credits them.
"""

import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional as F

from lightning_video.core.batches import ClipFormat
from lightning_video.core.draws import seed_of
from lightning_video.core.option import Count, Location, Probability, Whole, described
from lightning_video.datasets.cache import Clip
from lightning_video.datasets.clips import ClipData, Item, Splits

FPS = 16.0
# By caption: the name in `skimage.data`, or None for a procedural texture, and how often it is chosen.
PICTURES = {
    "a woman": ("astronaut", 4),
    "a man": ("camera", 2),
    "a cat": ("chelsea", 2),
    "coffee": ("coffee", 3),
    "a rocket": ("rocket", 2),
    "gravel": ("gravel", 1),
    "bricks": ("brick", 1),
    "shapes": (None, 5),
}
WHOLE = tuple(PICTURES)[:5]
SIDES = (72, 288)  # the range of a picture's short side in a clip, in pixels
FASTEST = 1.5  # pixels a frame; most clips are much slower
LEAVES, LEAF_RADII = 1500, (6.0, 200.0)


@functools.cache
def _photograph(name: str) -> Image.Image:
    from skimage import data

    return Image.fromarray(getattr(data, name)()).convert("RGB")


def _dead_leaves(rng: random.Random) -> Image.Image:
    """Shapes that hide each other, with as much area at every scale. They have the spectrum and edges of photos."""
    pen = ImageDraw.Draw(picture := Image.new("RGB", (512, 512)))
    palette = [[rng.gauss(0, 35) for _ in range(3)] for _ in range(4)]
    least, most = (radius**-1.5 for radius in LEAF_RADII)
    for _ in range(LEAVES):
        x, y, radius, light = (
            rng.uniform(0, 512),
            rng.uniform(0, 512),
            rng.uniform(least, most) ** (-2 / 3),
            rng.random(),
        )
        wide, colour = rng.lognormvariate(0, 0.6), tuple(int(255 * light + tint) for tint in rng.choice(palette))
        rng.choice([pen.ellipse, pen.rectangle])(
            (x - radius * wide, y - radius / wide, x + radius * wide, y + radius / wide), colour
        )
    return picture


def _recoloured(pixels: Tensor, rng: random.Random) -> Tensor:
    """Change the hue, saturation, contrast and tint of `[3, H, W]`, so that a few pictures cover all colours."""
    pixels = pixels[rng.sample(range(3), 3)] * rng.choice([1, 1, 1, -1])
    pixels = torch.lerp(pixels.mean(0), pixels, rng.uniform(0.3, 1.6))
    gain, tint = (torch.tensor([rng.gauss(mean, 0.15) for _ in range(3)]).view(3, 1, 1) for mean in (1, 0))
    return (pixels * gain * rng.uniform(0.6, 1.4) + tint).clamp(-1, 1)


def _moving(rng: random.Random, fastest: float, frames: int, height: int, width: int) -> Tensor:
    """Where each pixel of each frame looks under a pan, turn and zoom: (x, y) from the centre, `[T, H, W, 2]`."""
    speed, time = fastest * rng.random() ** 3, torch.arange(frames).view(-1, 1, 1)
    pan, turn = (speed * complex(rng.gauss(0, spread), rng.gauss(0, spread)) for spread in (0.7, 0.003))
    points = torch.complex(torch.arange(width) - width / 2, (torch.arange(height) - height / 2)[:, None])
    return torch.view_as_real((points + time * pan) * torch.exp(time * turn))


def _resized(picture: Image.Image, scale: float) -> Tensor:
    picture = picture.resize((round(scale * picture.width), round(scale * picture.height)), Image.Resampling.LANCZOS)
    return torch.from_numpy(np.array(picture)).movedim(-1, 0) / 127.5 - 1


def _seen(pixels: Tensor, points: Tensor, centre: Tensor | float = 0.0) -> Tensor:
    """Read `[3, h, w]` at `points` around `centre`, which is in [-1, 1]. The picture is mirrored at its edges."""
    grid = (centre + 2 * points / torch.tensor(pixels.shape[:0:-1])).flatten(0, 1)[None]
    seen = F.grid_sample(pixels[None], grid, "bicubic", "reflection", align_corners=False)
    return seen.view(3, *points.shape[:3]).clamp(-1, 1)


def _layer(subject: str, points: Tensor, rng: random.Random) -> Tensor:
    """A random part of a picture of `subject`, at a random scale and in random colours."""
    name = PICTURES[subject][0]
    picture = _dead_leaves(rng) if name is None else _photograph(name)
    pixels = _recoloured(_resized(picture, math.exp(rng.uniform(*map(math.log, SIDES))) / min(picture.size)), rng)
    mirror, centre = torch.tensor([rng.choice([-1, 1]), 1]), torch.tensor([rng.uniform(-0.6, 0.6) for _ in range(2)])
    return _seen(pixels, mirror * points, centre)


class PhotoClip(NamedTuple):
    split: str
    number: int
    length: int  # in chunks
    size: tuple[int, int]
    whole: bool = False  # one photograph, as it was taken

    @property
    def name(self) -> str:
        return f"{self.split} clip {self.number}"

    @property
    def subjects(self) -> list[str]:
        if self.whole:
            return [WHOLE[self.number % len(WHOLE)]]
        rng = random.Random(seed_of("subjects", self.split, self.number))
        return rng.choices(list(PICTURES), [weight for _, weight in PICTURES.values()], k=2)

    @property
    def caption(self) -> str:
        return " over ".join(self.subjects)

    @property
    def key(self) -> str:
        return repr(("photo world", *self))

    def render(self, frames: int) -> Tensor:
        """`[3, frames, H, W]` in [-1, 1]."""
        rng = random.Random(seed_of("photo", self.split, self.number))
        if self.whole:
            picture = _photograph(PICTURES[self.caption][0])
            scale = max(self.size[0] / picture.height, self.size[1] / picture.width)
            return _seen(_resized(picture, scale), _moving(rng, FASTEST / 8, frames, *self.size))
        points = [_moving(rng, FASTEST, frames, *self.size) for _ in self.subjects]
        front, back = (_layer(*each, rng) for each in zip(self.subjects, points, strict=True))
        radii = torch.tensor([rng.uniform(0.15, 0.4) * side for side in reversed(self.size)])
        return torch.lerp(back, front, ((1 - (points[0] / radii).norm(dim=-1)) * radii.min()).clamp(0, 1))

    def chunks(self, frames: int) -> Iterator[Tensor]:
        yield from self.render(frames * self.length).split(frames, 1)


class PhotoWorld(ClipData):
    """Clips of a cut-out that moves over a photograph or a texture. The starters for real footage are trained on them.

    Args:
        clips: Training clips.
        chunks: The length of every clip.
        size: The height and width.
        whole: The share of training clips that show one whole photograph, which teach where things are in the frame.
        validation_clips: Held-out clips. They show other parts and colours of the same photographs, and none whole.
    """

    @described
    def __init__(
        self,
        *,
        clips: Count = 600,
        chunks: Count = 3,
        size: tuple[Count, Count] = (64, 64),
        whole: Probability = 0.0,
        validation_clips: Count = 24,
        batch_size: Count = 8,
        validation_batch_size: Count = 8,
        workers: Whole = 0,
        cache: Location | None = None,
    ) -> None:
        super().__init__(batch_size, validation_batch_size, workers, cache)
        self.size = size
        self.training = [PhotoClip("training", n, chunks, size, whole=n < whole * clips) for n in range(clips)]
        self.validation = [PhotoClip("validation", n, chunks, size) for n in range(validation_clips)]

    def check(self) -> ClipFormat:
        return ClipFormat(*self.size, FPS)

    def split(self, cached: Callable[[Sequence[Clip]], list[Item]]) -> Splits:
        held_out = [item._replace(chunks=item.chunks[1:] or item.chunks) for item in cached(self.validation)]
        return Splits(cached(self.training), held_out)
