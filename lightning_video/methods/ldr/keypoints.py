"""Keypoints, their motion and the flow that they imply (Latent Dynamics Reasoning, arXiv 2608.09926).

A pose is `[..., K, 3]`: x along the columns, y down the rows, and a spread. The corner cells are at -1 and 1.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

LEAST_SPREAD = 0.04
BACKGROUND_PULL = 0.1  # the weight with which a cell stays where it is


def _axis(cells: int, like: Tensor) -> Tensor:
    return torch.linspace(-1, 1, cells, dtype=like.dtype, device=like.device)


def soft_argmax(logits: Tensor) -> Tensor:
    """Turn heatmaps `[..., K, H, W]` into a pose. Each axis has its own softmax, over logits averaged on the other."""
    means, variances = [], []
    for along in (logits.mean(-2), logits.mean(-1)):
        weights, axis = along.softmax(-1), _axis(along.shape[-1], along)
        means.append((weights * axis).sum(-1))
        variances.append((weights * (axis - means[-1][..., None]) ** 2).sum(-1))
    return torch.stack([*means, ((variances[0] + variances[1]) / 2 + 1e-6).sqrt()], -1)


def roll_out(given: Tensor, steps: int, kappa: Tensor, correction: Callable[[Tensor], Tensor]) -> Tensor:
    """Integrate `steps` poses `[B, steps, K, 3]` forward from the last three of `given`.

    A second difference well under `kappa` is treated as noise. The acceleration stays constant, and `correction`, a
    function of the flattened pose and velocity, is added only to the velocity.
    """
    first, second, state = given[:, -3:].flatten(2).unbind(1)
    velocity, change = state - second, state - 2 * second + first
    acceleration = change**3 / (change**2 + kappa**2)
    states = []
    for _ in range(steps):
        velocity = velocity + acceleration + correction(torch.cat([state, velocity], 1))
        state = state + velocity
        states.append(state)
    return torch.stack(states, 1).unflatten(2, (-1, 3))


def resize(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-2:] == (size, size) else F.interpolate(x, (size, size), mode="bilinear")


def sample(source: Tensor, flow: Tensor) -> Tensor:
    """Sample `source` `[B, C, H, W]` at `flow` `[B, N, xy, h, w]` as `[B, N, C, h, w]`, without N copies of it."""
    values = F.grid_sample(source, flow.movedim(2, -1).flatten(1, 2), padding_mode="border", align_corners=True)
    return values.unflatten(2, (flow.shape[1], -1)).transpose(1, 2)


class Motion:
    """The motion from a source pose `[B, K, 3]` to target poses `[B, N, K, 3]`, on a `cells` x `cells` grid."""

    def __init__(self, source: Tensor, targets: Tensor, cells: int) -> None:
        axis = _axis(cells, source)
        self.cells, self.grid = cells, torch.stack(torch.meshgrid(axis, axis, indexing="xy"))
        self.centre, self.spread = self._parts(source[:, None])
        self.target_centre, self.target_spread = self._parts(targets)
        self.from_source, self.from_target = self.grid - self.centre, self.grid - self.target_centre
        self.source_heat = self._gaussian(self.from_source, self.spread)

    @staticmethod
    def _parts(pose: Tensor) -> tuple[Tensor, Tensor]:
        return pose[..., :2, None, None], pose[..., 2:, None, None].clamp(min=LEAST_SPREAD)

    @staticmethod
    def _gaussian(offset: Tensor, spread: Tensor) -> Tensor:
        # Far from a narrow keypoint the value would be subnormal, which slows a CPU's convolutions many times.
        return (-offset.square().sum(3, keepdim=True) / (2 * spread**2)).clamp(min=-30).exp()

    def flows(self) -> Tensor:
        """`[B, N, 1 + K, xy, R, R]`: where each cell comes from, if it is background or moves with a keypoint."""
        moved = self.centre + self.spread / self.target_spread * self.from_target
        return torch.cat([self.grid.expand_as(moved[:, :, :1]), moved], 2)

    def heat(self) -> Tensor:
        """`[B, N, 1 + K, 1, R, R]`: positive where a keypoint arrives, negative where it leaves."""
        return F.pad(self._gaussian(self.from_target, self.target_spread) - self.source_heat, (0, 0) * 3 + (1, 0))

    @torch.no_grad()
    def mass(self) -> Tensor:
        """`[B, N, R, R]`: how many source cells land on each cell."""
        moved = self.target_centre + self.target_spread / self.spread * self.from_source
        pull = self.source_heat
        landing = (BACKGROUND_PULL * self.grid + (pull * moved).sum(2)) / (BACKGROUND_PULL + pull.sum(2))
        landing = (landing.flatten(3) + 1) * (self.cells - 1) / 2
        low = landing.floor()
        indices = torch.stack([low, low + 1]).long().clamp(0, self.cells - 1)
        shares = torch.stack([1 - (landing - low), landing - low])
        mass = torch.zeros_like(landing[:, :, 0])
        for row, row_share in zip(indices[..., 1, :], shares[..., 1, :], strict=True):
            for column, column_share in zip(indices[..., 0, :], shares[..., 0, :], strict=True):
                mass.scatter_add_(2, row * self.cells + column, row_share * column_share)
        return mass.unflatten(2, (self.cells, self.cells))

    def visible(self) -> Tensor:
        """`[B, N, R, R]`: 0 in holes and pile-ups, and 1 elsewhere."""
        mass = self.mass()
        return ((mass > 0.001) & (mass < 2)).to(mass.dtype)


def horizon_at(step: int, full_at: int, full: int) -> int:
    """The curriculum's rollout length: 4 frames, doubled after each quarter of `full_at` steps, and then `full`."""
    return full if step >= full_at else min(full, 4 << (step // max(1, full_at // 4)))
