"""Fills that need no learning, which a model has to beat.

Frames are uint8 `[T, H, W, 3]`, and masks are bool `[T, H, W]`, true in holes.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_video.methods.removal.paste import dilate, from_pixels, resized_mask, to_pixels

MOST_UNKNOWNS = 4096  # a larger hole is interpolated at a lower resolution, since the solver's time grows quickly
COARSEST = 12  # frames are aligned from coarse to fine, starting at about this short side
ROUNDS = 3  # of alignment at each size


def grey(source: Tensor, mask: Tensor) -> Tensor:
    """Fill the holes with mid-grey, which wins where their surroundings mislead."""
    return source.masked_fill(mask[..., None], 128)


def mean_fill(source: Tensor, mask: Tensor) -> Tensor:
    """Fill each frame's holes with the mean colour of the rest, or with grey if it is all hole."""
    known = ~mask[..., None]
    area = known.sum((-3, -2), keepdim=True)
    colour = torch.where(area > 0, (source * known).sum((-3, -2), keepdim=True) / area, 128)
    return torch.where(known, source, colour.round().byte())


def interpolated(source: Tensor, mask: Tensor) -> Tensor:
    """Fill each frame's holes by biharmonic interpolation: the smoothest surface that joins their surroundings."""
    from skimage.restoration import inpaint_biharmonic

    filled = mean_fill(source, mask).cpu()
    for frame, hole in zip(filled[:, None], mask.cpu()[:, None], strict=True):
        rows, columns = (math.ceil(side / max(math.sqrt(hole.sum() / MOST_UNKNOWNS), 1)) for side in hole.shape[1:])
        if (unknown := resized_mask(hole, rows, columns)[0]).any() and not unknown.all():
            pixels = to_pixels(frame, rows, columns, hole)[:, 0]
            smooth = inpaint_biharmonic(pixels.numpy(), unknown.numpy(), channel_axis=0)
            frame[hole] = from_pixels(torch.from_numpy(smooth)[:, None], *hole.shape[1:])[hole]
    return filled.to(source.device)


def _sampled(planes: Tensor, points: Tensor) -> Tensor:
    """Read `[N, C, H, W]` at the (x, y) pixel positions `[N, h, w, 2]`. Beyond the border all is zero."""
    return F.grid_sample(planes, (2 * points + 1) / points.new_tensor(planes.shape[:1:-1]) - 1, align_corners=False)


def _steps(planes: Tensor) -> Tensor:
    """Find how far the picture moves between frames, `[T - 1, 2]`. `planes` are its colours, then 1 where they show."""
    size = planes.shape[2:]
    steps = 2 * _steps(F.avg_pool2d(planes, 2)) if min(size) >= 2 * COARSEST else planes.new_zeros(len(planes) - 1, 2)
    axes = (torch.arange(side, device=planes.device) for side in reversed(size))
    points, before = torch.stack(torch.meshgrid(*axes, indexing="xy"), -1), planes[:-1]
    for _ in range(ROUNDS):  # Lucas-Kanade, with one window over all that both frames show
        moved = _sampled(planes[1:], points + steps[:, None, None])
        shows = ~dilate(torch.minimum(before[:, 3:], moved[:, 3:]) < 0.999, 3)
        slopes = torch.stack(torch.gradient((before + moved)[:, :3] / 2, dim=(3, 2)), 1) * shows[:, None]
        slopes, change = slopes.flatten(2), (moved - before)[:, :3].flatten(1)[..., None]
        steps = steps - (torch.linalg.pinv(slopes @ slopes.mT) @ (slopes @ change))[..., 0]
    return steps


def nearest_frame(source: Tensor, mask: Tensor) -> Tensor:
    """Copy each hidden pixel from the nearest frame that shows it, following the picture's global shift.

    Pixels that no frame shows are interpolated.
    """
    filled, left = source.clone(), mask.clone()
    with torch.autocast(source.device.type, enabled=False):
        planes = F.pad(source.float(), (0, 1), value=1).masked_fill(mask[..., None], 0).movedim(-1, 1)
        offsets = F.pad(_steps(planes).cumsum(0), (0, 0, 1, 0))
        for frame, (result, hole) in enumerate(zip(filled, left, strict=True)):
            for other in sorted(range(len(source)), key=lambda other: abs(other - frame))[1:]:
                if not len(places := hole.nonzero()):
                    break
                found = _sampled(planes[other, None], (places.flip(1) + offsets[other] - offsets[frame])[None, None])
                colours, weight = found[0, :, 0].T.split(3, 1)
                rows, columns = places[shows := weight[:, 0] > 0.9].T
                result[rows, columns], hole[rows, columns] = (colours / weight)[shows].round().byte(), False
    return interpolated(filled, left)
