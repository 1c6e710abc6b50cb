"""PhyWorld's five tasks (Kang et al., 2024), and billiards: drawing a scene, moving its balls and painting them."""

import cmath
import math
import random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_video.methods.ldr.phyworld import FRAME_TIME, GIVEN, WORLD, Task, Truth, truth_of

SIZE = 256  # pixels
FRAMES = 32  # the length of PhyWorld's clips
SUBSTEPS = 10  # physics steps per frame
GRAVITY = {"parabola": 2.5, "bouncing": 5.0}
RESTITUTION = 0.8  # of the floor
TABLE, STIFFNESS = 2.5, 16.0  # a billiard ball rolls freely this far from the centre; then a spring turns it back
LEAST_RADIUS = 0.2
COLOURS = ((255, 0, 0), (0, 0, 255))


class Ranges(NamedTuple):
    radius: tuple[float, float]
    speed: tuple[float, float]
    growth: tuple[float, float]  # the change in a looming ball's radius per frame, up or down


INSIDE = Ranges((0.7, 1.4), (1.0, 4.0), (0.0, 0.03))
OUTSIDE = Ranges((0.6, 2.0), (0.05, 6.0), (0.05, 0.09))


class Scene(NamedTuple):
    task: Task
    init: list[float]  # radius and speed; looming adds the growth; collision has both radii, then both speeds
    xs: list[float]  # where each ball starts
    y: float
    heading: float = 0.0  # radians anticlockwise from rightwards


def _within(values: list[float], ends: tuple[float, float]) -> bool:
    return all(ends[0] <= value <= ends[1] for value in values)


def _before_a_cushion(r: float, speed: float, frames: int, rng: random.Random) -> Scene | None:
    """Start a ball on the table, so that it first meets a cushion after the given frames, and well before the last."""
    distance = speed * FRAME_TIME * (GIVEN - 1 + rng.uniform(0, 0.3) * (frames - GIVEN))
    quarter, slant = 1j ** rng.randrange(4), rng.uniform(-1.2, 1.2)
    contact = TABLE * complex(1, rng.uniform(-1, 1))  # on the right cushion, from the picture's centre
    start, heading = quarter * (contact - cmath.rect(distance, slant)), cmath.phase(quarter) + slant
    if max(abs(start.real), abs(start.imag)) > TABLE:
        return None
    return Scene("billiards", [r, speed], [WORLD / 2 + start.real], WORLD / 2 + start.imag, heading)


def _push(position: float) -> float:
    """The acceleration that the cushions give along one axis."""
    offset = position - WORLD / 2
    return STIFFNESS * (min(max(offset, -TABLE), TABLE) - offset)


def _attempt(task: Task, in_distribution: bool, frames: int, rng: random.Random) -> Scene | None:
    ranges, balls = INSIDE if in_distribution else OUTSIDE, 2 if task == "collision" else 1
    radii, speeds = ([rng.uniform(*ends) for _ in range(balls)] for ends in (ranges.radius, ranges.speed))
    if not in_distribution and _within(radii, INSIDE.radius) and _within(speeds, INSIDE.speed):
        return None
    r, init, share = max(radii), radii + speeds, frames / FRAMES  # a shorter clip gets a shorter run-up
    heights = {"parabola": (WORLD - 1.5 - r, WORLD - 0.5 - r), "bouncing": (r + 1, r + 3)}
    y = rng.uniform(*heights.get(task, (r + 0.5, WORLD - 0.5 - r)))
    if task == "collision":
        room = WORLD - 2 * sum(radii)
        least, most = 0.8 * share * sum(speeds), min(2.4 * share * sum(speeds), room)
        if most < least:
            return None
        gap = rng.uniform(least, most)
        left = radii[0] + rng.uniform(0, room - gap)
        return Scene(task, init, [left, left + sum(radii) + gap], y)
    if task == "billiards":
        return _before_a_cushion(r, speeds[0], frames, rng)
    if task == "looming":
        init.append(rng.choice((-1, 1)) * rng.uniform(*ranges.growth))
        if r + init[2] * (frames - 1) < LEAST_RADIUS:
            return None
    furthest = WORLD - r - 2.4 * share * speeds[0]
    return Scene(task, init, [rng.uniform(r, furthest if furthest > r else r + 0.5)], y)


def draw_scene(task: Task, in_distribution: bool, frames: int, seed: int) -> Scene:
    """Sample a scene by rejection. Clips longer than PhyWorld's get the same initial conditions as PhyWorld's."""
    rng = random.Random(seed)
    while (scene := _attempt(task, in_distribution, min(frames, FRAMES), rng)) is None:
        pass
    return scene


def simulate(scene: Scene, frames: int) -> Truth:
    """Integrate by semi-implicit Euler in steps of 0.01 s. Frame i is taken after 10 i + 1 steps."""
    task, init, xs, y, heading = scene
    tick, rise, r = FRAME_TIME / SUBSTEPS, init[1] * math.sin(heading), init[0]
    speeds, positions = [init[2], -init[3]] if task == "collision" else [init[1] * math.cos(heading)], []
    for step in range(SUBSTEPS * (frames - 1) + 1):
        rise -= GRAVITY.get(task, 0.0) * tick
        if task == "billiards":
            speeds, rise = [speeds[0] + _push(xs[0]) * tick], rise + _push(y) * tick
        xs, y = [x + speed * tick for x, speed in zip(xs, speeds, strict=True)], y + rise * tick
        if task == "bouncing" and y < r:
            y, rise = r, -RESTITUTION * rise
        if task == "collision" and (overlap := r + init[1] - (xs[1] - xs[0])) > 0 and speeds[0] > speeds[1]:
            since = overlap / (speeds[0] - speeds[1])  # the time since they touched, within this step
            common = (r**2 * speeds[0] + init[1] ** 2 * speeds[1]) / (r**2 + init[1] ** 2)
            xs = [x + 2 * (common - speed) * since for x, speed in zip(xs, speeds, strict=True)]
            speeds = [2 * common - speed for speed in speeds]
        if step % SUBSTEPS == 0:
            positions.append([[x, y] for x in xs])
    radii = [max(r + init[2] * index, LEAST_RADIUS) for index in range(frames)] if task == "looming" else None
    return truth_of(task, init, positions, radii)


def paint(truth: Truth) -> Tensor:
    """Render the red ball and then the blue one on white, as uint8 `[T, 256, 256, 3]`."""
    frames = np.full((len(truth.positions), SIZE, SIZE, 3), 255, np.uint8)
    axis = np.linspace(0, WORLD, SIZE)
    for frame, centres, radii in zip(frames, truth.positions.tolist(), truth.radii.tolist(), strict=True):
        for (x, y), r, colour in zip(centres, radii, COLOURS, strict=True):
            if not math.isnan(r):
                rows, columns = (slice(*np.searchsorted(axis, (c - r, c + r))) for c in (WORLD - y, x))
                squared = (axis[rows, None] - (WORLD - y)) ** 2 + (axis[columns] - x) ** 2
                cover = np.clip((r**2 - squared) / (0.03 * r**2), 0, 1)[..., None]
                below = frame[rows, columns]
                frame[rows, columns] = below + cover * (np.array(colour) - below)
    return torch.from_numpy(frames)
