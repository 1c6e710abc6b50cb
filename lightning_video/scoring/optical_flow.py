"""Dense optical flow by coarse-to-fine Lucas-Kanade."""

import torch
from torch import Tensor
from torch.nn import functional as F

WINDOW = 7  # the side of the window whose pixels are assumed to move together
COARSEST = 12  # a level is halved while its short side stays at or above this
ROUNDS = 2  # iterations at each level
DAMPING = 0.03  # a squared gradient: flatter regions keep the flow of the coarser level


def _warped(frames: Tensor, flow: Tensor) -> Tensor:
    height, width = frames.shape[-2:]
    rows, columns = (torch.arange(side, device=frames.device) + 0.5 for side in (height, width))
    grid = torch.stack([(columns + flow[:, 0]) / width, (rows[:, None] + flow[:, 1]) / height], -1)
    return F.grid_sample(frames, 2 * grid - 1, padding_mode="border", align_corners=False)


def _window(side: int, like: Tensor) -> Tensor:
    """The matrix that takes a running mean along a side."""
    index = torch.arange(side, device=like.device)
    near = ((index[:, None] - index).abs() <= WINDOW // 2).to(like)
    return near / near.sum(1, keepdim=True)


def _refined(before: Tensor, after: Tensor, flow: Tensor) -> Tensor:
    moved = _warped(after, flow)
    (dy, dx), dt = torch.gradient((before + moved) / 2, dim=(2, 3)), moved - before
    rows, columns = (_window(side, before) for side in before.shape[-2:])
    xx, xy, yy, xt, yt = (rows @ torch.cat([dx * dx, dx * dy, dy * dy, dx * dt, dy * dt], 1) @ columns.T).unbind(1)
    xx, yy = xx + DAMPING, yy + DAMPING
    step = torch.stack([xy * yt - yy * xt, xy * xt - xx * yt], 1) / (xx * yy - xy**2)[:, None]
    return rows @ (flow + step) @ columns.T


def optical_flow(before: Tensor, after: Tensor) -> Tensor:
    """The flow (x, y) in pixels, `[N, 2, H, W]`, between grey frames `[N, 1, H, W]` of about unit variance."""
    height, width = size = before.shape[-2:]
    if min(size) < 2 * COARSEST:
        flow = before.new_zeros(len(before), 2, *size)
    else:
        halves = (F.interpolate(x, (height // 2, width // 2), mode="bilinear", antialias=True) for x in (before, after))
        flow = 2 * F.interpolate(optical_flow(*halves), size, mode="bilinear")
    for _ in range(ROUNDS):
        flow = _refined(before, after, flow)
    return flow
