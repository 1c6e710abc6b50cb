"""PhyWorld's conventions, which its data, its scores and the LDR regime share."""

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn import functional as F

Task = Literal["uniform", "parabola", "collision", "bouncing", "looming", "billiards"]
TASKS: tuple[Task, ...] = get_args(Task)
WORLD = 10.0  # the side of the picture, in world units
FRAME_TIME = 0.1  # seconds
GIVEN = 3  # the number of conditioning frames that a prediction starts from
PLAYBACK_FPS = 8.0


class Truth(NamedTuple):
    """A clip's ground truth, in world units with y up. The red ball is first; an absent blue one is NaN."""

    task: Tensor  # an index into TASKS
    init: Tensor  # [4]: the task's radii and speeds, padded with zeros. No score reads it.
    positions: Tensor  # [T, ball, xy]
    radii: Tensor  # [T, ball]

    def mirrored(self) -> "Truth":
        positions, init = self.positions.clone(), self.init.clone()
        positions[..., 0] = WORLD - positions[..., 0]
        init[slice(2, 4) if TASKS[self.task] == "collision" else 1] *= -1
        return self._replace(init=init, positions=positions)


def truth_of(task: Task, init: object, positions: object, radii: object = None) -> Truth:
    """Build the ground truth from one row of PhyWorld's streams. Only the looming task has `radii`."""
    start, centres = (torch.as_tensor(x, dtype=torch.float64) for x in (init, positions))
    balls = 2 if task == "collision" else 1
    centres = centres.view(len(centres), balls, 2)
    sizes = torch.as_tensor(radii, dtype=torch.float64)[:, None] if task == "looming" else start[:balls]
    return Truth(
        torch.tensor(TASKS.index(task)),
        F.pad(start, (0, 4 - len(start))),
        F.pad(centres, (0, 0, 0, 2 - balls), value=torch.nan),
        F.pad(sizes.expand(len(centres), balls), (0, 2 - balls), value=torch.nan),
    )


class PhysicsBatch(NamedTuple):
    frames: Tensor  # uint8 [B, T, S, S, 3], to save memory: all clips of an update are loaded at once
    truth: Truth
    in_distribution: Tensor  # [B], bool
    sample_index: Tensor
    valid: Tensor


def resized(frames: Tensor, size: int) -> Tensor:
    """Resize uint8 `[T, H, W, 3]` to a square. Below half size it averages areas, since bilinear would skip pixels."""
    if frames.shape[1:3] == (size, size):
        return frames
    mode = "area" if max(frames.shape[1:3]) > 2 * size else "bilinear"
    return F.interpolate(frames.permute(0, 3, 1, 2).float(), (size, size), mode=mode).round().byte().permute(0, 2, 3, 1)


def to_pixels(frames: Tensor) -> Tensor:
    """uint8 `[..., T, H, W, 3]` as `[..., 3, T, H, W]` in [-1, 1]."""
    return frames.movedim(-1, -4) / 127.5 - 1
