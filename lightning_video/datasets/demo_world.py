"""The demo world: one ball that crosses a plain background and wraps round its edges."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_video.core.batches import ClipFormat
from lightning_video.core.demo import CAPTIONS, RADIUS, SIZE, SPEED, distance_from
from lightning_video.core.draws import seed_of
from lightning_video.core.option import Count, Location, Probability, Whole, described
from lightning_video.datasets.cache import Clip
from lightning_video.datasets.clips import ClipData, Item, Splits

DARK, BRIGHT = 0.1, 0.95
FPS = 16.0


class BallClip(NamedTuple):
    split: str
    number: int
    length: int  # in chunks
    varied: bool = False  # any colour, over a drifting texture

    @property
    def name(self) -> str:
        return f"{self.split} clip {self.number}"

    @property
    def caption(self) -> str:
        return list(CAPTIONS)[self.number % len(CAPTIONS)]

    @property
    def key(self) -> str:
        return repr(("demo world", *self))

    def render(self, frames: int) -> Tensor:
        """`[3, frames, 64, 64]` in [-1, 1]."""
        generator = torch.Generator().manual_seed(seed_of(self.split, self.number))

        def uniform(*shape: int) -> Tensor:
            return torch.rand(shape, generator=generator)

        channel, heading = CAPTIONS[self.caption]
        centres = SIZE * uniform(2) + SPEED * torch.arange(frames)[:, None] * torch.tensor(heading)
        cover = (RADIUS + 0.5 - distance_from(centres)).clamp(0, 1)
        ball, ground = torch.tensor([BRIGHT if c == channel else DARK for c in range(3)]), torch.tensor(DARK)
        if self.varied:
            ball, cells = uniform(3), 2 + int(7 * uniform())
            knots = 0.7 * (uniform(1, 3, 1, cells, cells) + uniform(1, 1, 1, cells, cells)) - 0.2
            knots = knots + 0.3 * (uniform(1, 1, 2, cells, cells) - 0.5)
            ground = F.interpolate(knots.clamp(0, 1), (frames, SIZE, SIZE), mode="trilinear")[0]
        return 2 * (cover * ball.view(3, 1, 1, 1) + (1 - cover) * ground) - 1

    def chunks(self, frames: int) -> Iterator[Tensor]:
        yield from self.render(frames * self.length).split(frames, 1)


class DemoWorld(ClipData):
    """64x64 clips with the 12 captions `a {red|green|blue} ball moves {left|right|up|down}`.

    Args:
        clips: Training clips, each with a start of its own.
        chunks: The length of every clip.
        validation_clips: Held-out clips. Validation also generates one new sample for each.
        varied: The share of training clips with any colour and a textured background, which teach a codec more
            than three colours. Their captions do not describe them.
    """

    is_demo_world = True

    @described
    def __init__(
        self,
        *,
        clips: Count = 240,
        chunks: Count = 4,
        validation_clips: Count = 96,
        varied: Probability = 0.0,
        batch_size: Count = 12,
        validation_batch_size: Count = 24,
        workers: Whole = 0,
        cache: Location | None = None,
    ) -> None:
        super().__init__(batch_size, validation_batch_size, workers, cache)
        self.training = [BallClip("training", n, chunks, varied=n < varied * clips) for n in range(clips)]
        self.validation = [BallClip("validation", n, chunks) for n in range(validation_clips)]

    def check(self) -> ClipFormat:
        return ClipFormat(SIZE, SIZE, FPS)

    def split(self, cached: Callable[[Sequence[Clip]], list[Item]]) -> Splits:
        # A clip's first chunk starts at a random position, so only later chunks have a ground truth.
        held_out = [item._replace(chunks=item.chunks[1:] or item.chunks) for item in cached(self.validation)]
        return Splits(cached(self.training), held_out)
