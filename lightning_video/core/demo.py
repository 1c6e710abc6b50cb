"""The constants and geometry of the demo world, which its renderer and its judge share."""

import torch
from torch import Tensor

SIZE = 64
RADIUS = 10.0
SPEED = 2.0  # pixels a frame
COLOURS = ("red", "green", "blue")
DIRECTIONS = {"left": (-1.0, 0.0), "right": (1.0, 0.0), "up": (0.0, -1.0), "down": (0.0, 1.0)}  # (x, y)
CAPTIONS = {
    f"a {colour} ball moves {way}": (channel, heading)
    for way, heading in DIRECTIONS.items()
    for channel, colour in enumerate(COLOURS)
}


def wrapped(offset: Tensor) -> Tensor:
    """The shortest offset on a torus, since the world's edges wrap around."""
    return (offset + SIZE / 2) % SIZE - SIZE / 2


def distance_from(centre: Tensor) -> Tensor:
    """Each pixel's distance from (x, y) centres `[..., 2]`, as `[..., SIZE, SIZE]`."""
    dx, dy = wrapped(torch.arange(SIZE, device=centre.device) + 0.5 - centre[..., None]).unbind(-2)
    return torch.hypot(dx[..., None, :], dy[..., :, None])
