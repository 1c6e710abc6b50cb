"""Synthetic scenes for every kind of task: one shape that crosses a plain background, as in the demo world."""

import itertools
import random
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from lightning_video.core import demo
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, Probability, option
from lightning_video.datasets.demo_world import BRIGHT, DARK, FPS
from lightning_video.methods.perceiver.data.items import Item, Items

LENGTH = 9  # frames
STILL = "still"
LINES = 8  # lines that are joined for the masked language model
_COLOURS = {
    "red": (1, 0, 0),
    "green": (0, 1, 0),
    "blue": (0, 0, 1),
    "yellow": (1, 1, 0),
    "purple": (1, 0, 1),
    "white": (1, 1, 1),
}
_RADII = {"small": (8.0, 10.5), "large": (12.0, 15.0)}
_POSITIONS = ("start_x", "end_x", "start_y", "end_y")
_VALUES = {
    "colour": tuple(_COLOURS),
    "shape": ("ball", "ring", "cross"),
    "motion": (*demo.DIRECTIONS, STILL),
    "size": tuple(_RADII),
    # The quarter of the width or height. Each fact has its own letters, so that word order does not matter.
    **{fact: tuple(letters) for fact, letters in zip(_POSITIONS, ("bcde", "fghi", "jklm", "nopq"), strict=True)},
}
_QUESTIONS = {"colour": "what colour is it", "shape": "what shape is it", "motion": "which way does it move"}

Fact = Literal["colour", "shape", "motion", "size", "start_x", "end_x", "start_y", "end_y"]


class Scene(NamedTuple):
    """The parameters of one scene. Lengths are in pixels of the demo world, and brightness is in [0, 1]."""

    colour: str
    shape: str
    motion: str
    size: str
    start: tuple[float, float]
    radius: float = demo.RADIUS
    speed: float = demo.SPEED
    paint: tuple[float, float] = (DARK, BRIGHT)  # the brightness of the channels that its colour lacks, and has
    ground: tuple[float, ...] = (DARK, DARK, DARK)
    blur: float = 1.0  # the width of its edge, in pixels of the result
    noise: float = 0.0

    @classmethod
    def drawn(cls, rng: random.Random, demo_share: float) -> "Scene":
        between, start = rng.uniform, (demo.SIZE * rng.random(), demo.SIZE * rng.random())
        if rng.random() < demo_share:
            return cls(rng.choice(demo.COLOURS), "ball", rng.choice(list(demo.DIRECTIONS)), "small", start)
        colour, shape, motion, size = (rng.choice(_VALUES[fact]) for fact in cls._fields[:4])
        look = (between(0, 0.25), between(0.75, 1)), tuple(between(0, 0.25) for _ in range(3)), between(1, 2)
        return cls(
            colour, shape, motion, size, start, between(*_RADII[size]), between(1.2, 3.2), *look, between(0, 0.04)
        )

    def centred(self, rng: random.Random) -> "Scene":
        """Move the scene so that the shape is near the centre halfway through the clip."""
        way = self.speed * (LENGTH - 1) / 2
        x, y = (demo.SIZE / 2 + rng.uniform(-10, 10) - way * step for step in self.heading)
        return self._replace(start=(x, y))

    @property
    def heading(self) -> tuple[float, float]:
        return demo.DIRECTIONS.get(self.motion, (0.0, 0.0))

    def word(self, fact: str) -> str:
        if fact not in _POSITIONS:
            return str(getattr(self, fact))
        axis, at_end = divmod(_POSITIONS.index(fact), 2)
        place = self.start[axis] + at_end * self.speed * (LENGTH - 1) * self.heading[axis]
        return _VALUES[fact][int(4 * place // demo.SIZE) % 4]

    def caption(self, video: bool) -> str:
        action = " stays still" if self.motion == STILL else f" moves {self.motion}"
        return f"a {self.colour} {self.shape}{action * video}"

    def span(self) -> tuple[int, float]:
        return LENGTH, FPS

    def frames(self, numbers: Sequence[int], side: int) -> Tensor:
        pixel = demo.SIZE / side
        centres = np.add(self.start, self.speed * np.outer(numbers, self.heading))
        offsets = (pixel * (np.arange(side) + 0.5) - centres[..., None] + demo.SIZE / 2) % demo.SIZE - demo.SIZE / 2
        dx, dy = np.abs(offsets, dtype=np.float32).transpose(1, 0, 2)
        dx, dy = dx[:, None, :], dy[:, :, None]
        if self.shape == "cross":
            depth = np.minimum(self.radius - np.maximum(dx, dy), 0.25 * self.radius - np.minimum(dx, dy))
        else:
            depth = self.radius - np.sqrt(dx * dx + dy * dy)
            depth = np.minimum(depth, 0.4 * self.radius - depth) if self.shape == "ring" else depth
        cover = (depth / (pixel * self.blur) + 0.5).clip(0, 1)
        paint, ground = (
            2 * np.array(x, np.float32).reshape(3, 1, 1, 1) - 1
            for x in ([self.paint[on] for on in _COLOURS[self.colour]], self.ground)
        )
        pixels = ground + cover * (paint - ground)
        if self.noise:
            grain = np.random.default_rng(seed_of(*map(repr, self.start), *numbers)).random(pixels.shape, np.float32)
            pixels = (pixels + 4 * self.noise * (grain - 0.5)).clip(-1, 1)
        return torch.from_numpy(pixels)


class _Split(Sequence[Item]):
    def __init__(self, scenes: "TaskScenes", kind: str, video: bool, split: str, count: int) -> None:
        self.scenes, self.kind, self.video, self.split, self.count_ = scenes, kind, video, split, count
        facts = [fact for fact in _QUESTIONS if video or fact != "motion"] if kind == "vqa" else scenes.label
        values = [_VALUES[fact] for fact in facts]
        self.facts = facts
        self.names = (
            list(itertools.chain(*values) if kind == "vqa" else map(" ".join, itertools.product(*values)))
            if facts
            else []
        )

    def __len__(self) -> int:
        return self.count_

    def __getitem__(self, number: Any) -> Any:
        if number >= self.count_:
            raise IndexError(number)
        rng = random.Random(seed_of("task scenes", self.split, number))
        scene = Scene.drawn(rng, self.scenes.demo)
        if self.split == "training" and rng.random() < self.scenes.centred:
            scene = scene.centred(rng)
        if self.kind == "masked_lm":  # each caption appears twice, so that a masked word can be inferred
            scenes = [scene, *(Scene.drawn(rng, self.scenes.demo) for _ in range(LINES // 2 - 1))]
            return Item(None, tuple(each.caption(video=True) for each in scenes for _ in range(2)))
        if self.kind == "vqa":
            fact = rng.choice(self.facts)
            return Item(scene, (_QUESTIONS[fact],), {self.names.index(scene.word(fact)): 1.0})
        scores = {self.names.index(" ".join(map(scene.word, self.facts))): 1.0} if self.facts else {}
        if self.kind == "text_classification":
            return Item(None, (scene.caption(video=True),), scores)
        return Item(scene, (scene.caption(self.video),), scores)


@option
class TaskScenes:
    """Synthetic scenes: a ball, ring or cross of six colours that moves one of four ways or stays still."""

    label: tuple[Fact, ...] = ()  # for classification: the facts that a class is named after
    count: Count = 100_000  # training scenes
    validation: Annotated[int, Field(ge=0)] = 512  # held-out scenes
    demo: Probability = 0.2  # the share of scenes that are the demo world's
    centred: Probability = 0.3  # the share of training scenes that keep near the middle, where direction is easier

    def items(self, kind: str, video: bool) -> Items:
        if bool(self.label) != kind.endswith("classification"):
            raise UserError("label is for classification, which needs it; give facts such as [shape,motion], or none")
        for fact in self.label:
            if fact in ("motion", "end_x", "end_y") and kind == "classification" and not video:
                raise UserError(f"label has {fact}, which a picture does not show; give the task video frames")
            if fact not in _QUESTIONS and kind == "text_classification":
                raise UserError(f"label has {fact}, which the captions do not tell; remove it")
        training = _Split(self, kind, video, "training", self.count)
        held_out = _Split(self, kind, video, "validation", self.validation)
        return Items(training, held_out, [[name] for name in training.names])
