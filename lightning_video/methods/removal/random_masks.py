"""Random holes: strokes, boxes and squares, as in LaMa (Suvorov et al., 2022)."""

import math
import random
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from PIL import Image, ImageDraw
from pydantic import AfterValidator
from torch import Tensor

from lightning_video.core.errors import UserError
from lightning_video.core.files import absolute
from lightning_video.core.option import Count, Location, Probability, option
from lightning_video.methods.removal.mask_presets import NAMES, Boxes, Preset, Strokes, read_preset

MAX_ATTEMPTS = 1000  # attempts before `area` is taken to be unreachable

Point = tuple[int, int]


class _Canvas:
    def __init__(self, height: int, width: int, scale: float, rng: random.Random) -> None:
        self.height, self.width, self.scale, self.rng = height, width, scale, rng
        self.image = Image.new("L", (width, height))
        self.pen = ImageDraw.Draw(self.image)

    def scaled(self, length: int) -> int:
        return max(round(length * self.scale), 1)

    def _walk(self, shape: Strokes) -> Iterator[tuple[Point, Point, int]]:
        """Each segment's start, end and width."""
        rng = self.rng
        for line in range(rng.randint(shape.min_times, shape.max_times + 1)):
            x, y = rng.randrange(self.width), rng.randrange(self.height)
            for _ in range(rng.randint(1, 5)):
                angle = (0.01 + rng.randrange(shape.max_angle)) * (1 if line % 2 else -1)
                length, start = self.scaled(10 + rng.randrange(shape.max_len)), (x, y)
                x = min(max(int(x + length * math.sin(angle)), 0), self.width)
                y = min(max(int(y + length * math.cos(angle)), 0), self.height)
                yield start, (x, y), self.scaled(5 + rng.randrange(shape.max_width))

    def irregular(self, shape: Strokes) -> None:
        for start, end, width in self._walk(shape):
            # Like OpenCV, with which the presets were written, cover each pixel that an edge of the line crosses.
            width = (width + round(min(self.scale, 1))) | 1
            self.pen.line((start, end), 1, width)
            for cap in (start, end):
                self.pen.circle(cap, width // 2, 1)

    def squares(self, shape: Strokes) -> None:
        for (x, y), _, width in self._walk(shape):
            half = max(width // 2, 1)
            self.pen.rectangle((x - half, y - half, x + half - 1, y + half - 1), 1)

    def box(self, shape: Boxes) -> None:
        rng, short = self.rng, min(self.height, self.width)
        margin = min(shape.margin and self.scaled(shape.margin), (short - 1) // 2)
        longest = max(min(self.scaled(shape.bbox_max_size), short - 2 * margin - 1), 1)
        for _ in range(rng.randint(shape.min_times, shape.max_times)):
            wide, high = (rng.randint(min(self.scaled(shape.bbox_min_size), longest), longest) for _ in range(2))
            x, y = rng.randint(margin, self.width - margin - wide), rng.randint(margin, self.height - margin - high)
            self.pen.rectangle((x, y, x + wide - 1, y + high - 1), 1)


@option
class RandomMasks:
    """Random holes: strokes, boxes or squares. Every length is scaled by the picture's short side over `size`."""

    # thin, medium or thick, then _256 or _512; or a YAML file that holds `mask_generator_kwargs`
    preset: Annotated[Location, AfterValidator(lambda v: v if v in NAMES else str(absolute(v)))] = "medium_512"
    size: Count | None = None  # the side that the preset was written for: the number that ends its name, else 512
    area: tuple[Probability, Probability] = (0.0, 1.0)  # the allowed share of the picture; other masks are redrawn

    def __post_init__(self) -> None:
        if self.area[0] >= self.area[1]:
            raise UserError(f"area={list(self.area)} is an empty range; write [least, most]")

    @cached_property
    def _shapes(self) -> tuple[Preset, int]:
        named = re.search(r"_(\d{3,})$", Path(self.preset).stem)
        return read_preset(self.preset), self.size or (int(named[1]) if named else 512)

    def check(self, height: int, width: int) -> None:
        """Refuse a preset that cannot be read, or that cannot meet `area`."""
        self.draw(height, width, random.Random(0))

    def draw(self, height: int, width: int, rng: random.Random) -> Tensor:
        """Bool `[height, width]`, true in the hole, and never empty."""
        preset, size = self._shapes
        for _ in range(MAX_ATTEMPTS):
            canvas = _Canvas(height, width, min(height, width) / size, rng)
            (kind,) = rng.choices(list(preset.weights), list(preset.weights.values()))
            getattr(canvas, kind)(getattr(preset, f"{kind}_kwargs"))
            mask = np.asarray(canvas.image).view(bool) != (rng.random() < preset.invert_proba)
            if (share := np.count_nonzero(mask) / mask.size) and self.area[0] <= share <= self.area[1]:
                return torch.from_numpy(mask)
        raise UserError(f"none of {MAX_ATTEMPTS} masks of {self.preset} has an area in {list(self.area)}; widen area")
