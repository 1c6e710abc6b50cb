"""Compositing a fill into its source. Frames are uint8 `[T, H, W, 3]`; masks are bool `[..., H, W]`, true in holes."""

import functools
from typing import Literal, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torch.nn import functional as F

from lightning_video.core.option import Whole, option

BLUR = 3  # the radius of Moebius's blurred paste
GAIN = 1.1  # multiplies the offset of colour compensation
MARGIN = 16  # the least context that `focus` keeps; the blurred paste and the ring reach no further


class Box(NamedTuple):
    top: int
    bottom: int  # excluded, like `right`
    left: int
    right: int

    @property
    def index(self) -> tuple[slice, slice, slice]:  # type: ignore[override]
        """The index that crops frames or their masks to this box."""
        return slice(None), slice(self.top, self.bottom), slice(self.left, self.right)


def dilate(mask: Tensor, side: int) -> Tensor:
    """Dilate with a square of this side. Pixels beyond the border are ignored."""
    if side <= 1:
        return mask
    height, width = mask.shape[-2:]
    padded = F.pad(mask, (side // 2, (side - 1) // 2) * 2)
    rows = functools.reduce(torch.logical_or, (padded[..., i : i + height, :] for i in range(side)))
    return functools.reduce(torch.logical_or, (rows[..., i : i + width] for i in range(side)))


def close(mask: Tensor, side: int) -> Tensor:
    """Morphological closing with a square. The erosion's kernel is mirrored, so that an even side loses no hole."""
    return ~dilate(~dilate(mask, side).flip(-2, -1), side).flip(-2, -1)


def resized_mask(mask: Tensor, height: int, width: int) -> Tensor:
    """Resize `[T, H, W]`: nearest when enlarging, and max pooling when shrinking, so that no hole is lost."""
    if mask.shape[-2:] == (height, width):
        return mask
    small = F.adaptive_max_pool2d(mask[:, None].float(), (min(height, mask.shape[-2]), min(width, mask.shape[-1])))
    return F.interpolate(small, (height, width), mode="nearest-exact")[:, 0] > 0


def _scaled(planes: Tensor, height: int, width: int) -> Tensor:
    if planes.shape[-2:] == (height, width):
        return planes
    return F.interpolate(planes, (height, width), mode="bilinear", antialias=True)


def to_pixels(frames: Tensor, height: int, width: int, hidden: Tensor | None = None) -> Tensor:
    """Resize frames to `[3, T, height, width]` in [-1, 1]. `hidden` pixels become 0 and do not leak into the rest."""
    resized = []
    for index, frame in enumerate(frames):  # one at a time, since sources can be large
        planes = frame.movedim(-1, 0)[None] / 127.5 - 1
        if hidden is None:
            resized.append(_scaled(planes, height, width)[0])
        else:
            hole = hidden[index, None]
            total = _scaled(planes.masked_fill(hole, 0), height, width)[0]
            weight = _scaled((~hole)[None].float(), height, width)[0]
            resized.append((total / weight.clamp(min=1e-6)).masked_fill(resized_mask(hole, height, width), 0))
    return torch.stack(resized, 1)


def from_pixels(pixels: Tensor, height: int, width: int) -> Tensor:
    """`[3, T, h, w]` in [-1, 1] as frames of this size, on the CPU."""
    frames = (_scaled(planes[None].float(), height, width)[0] for planes in pixels.cpu().unbind(1))
    return torch.stack([((frame.clamp(-1, 1) + 1) * 127.5).round().byte().movedim(0, -1) for frame in frames])


def bounds(mask: Tensor) -> Box | None:
    """The smallest box that holds every hole of `[H, W]`."""
    rows, columns = (mask.any(axis).nonzero()[:, 0].tolist() for axis in (1, 0))
    return Box(rows[0], rows[-1] + 1, columns[0], columns[-1] + 1) if rows else None


def focus(mask: Tensor, height: int, width: int) -> Box:
    """The crop of a frame `[H, W]` for a model of this size: the holes, with as much context again around them.

    The crop has the model's aspect ratio and at least its size, as far as the frame allows.
    """
    rows, columns = mask.shape
    if (box := bounds(mask)) is None:
        return Box(0, rows, 0, columns)
    tall, wide = box.bottom - box.top, box.right - box.left
    scale = max(1, (tall + max(tall, 2 * MARGIN)) / height, (wide + max(wide, 2 * MARGIN)) / width)
    tall, wide = min(round(scale * height), rows), min(round(scale * width), columns)
    top = min(max((box.top + box.bottom - tall) // 2, 0), rows - tall)
    left = min(max((box.left + box.right - wide) // 2, 0), columns - wide)
    return Box(top, top + tall, left, left + wide)


def ring(mask: Tensor) -> Tensor:
    """The surroundings of the holes in `[H, W]`: their bounding box, grown by about five pixels, minus the holes."""
    around = torch.zeros_like(mask)
    if (box := bounds(mask)) is not None:
        spans = []
        for low, high in ((box.top, box.bottom - 1), (box.left, box.right - 1)):
            centre, reach = (low + high) // 2, (high - low + 11) // 2
            spans.append(slice(max(centre - reach, 0), centre + reach + 1))
        around[spans[0], spans[1]] = True
    return around & ~mask


def colour_offset(source: Tensor, fill: Tensor, mask: Tensor) -> Tensor:
    """The mean of source - fill over the rings, `[3]`. All frames share it, so that it cannot cause flicker."""
    rings = torch.stack([ring(each) for each in mask])
    return (source[rings].float() - fill[rings].float()).sum(0) / rings.sum().clamp(min=1)


def feathered(mask: Tensor, reach: int) -> Tensor:
    """1 in the holes, falling evenly over `reach` pixels around them, and exactly 0 beyond."""
    total = mask.float()
    for _ in range(reach):
        mask = dilate(mask, 3)
        total += mask
    return total / (reach + 1)


def blurred(mask: Tensor) -> Tensor:
    """The blend weight of Moebius's paste: a Gaussian blur of `mask` `[H, W]`."""
    image = Image.fromarray(mask.cpu().numpy().astype(np.uint8) * 255).filter(ImageFilter.GaussianBlur(BLUR))
    return torch.from_numpy(np.array(image)).to(mask.device) / 255


@option
class Paste:
    """Which pixels a model is asked to fill, and how its fill joins the source."""

    # "feather" leaves every pixel outside the edit region as it is. "blur" is Moebius's: it keeps some of the object
    # at the edge, and changes pixels around it. "none" gives the model's whole frame.
    kind: Literal["feather", "blur", "none"] = "feather"
    dilation: Whole = 8  # pixels by which the edit region exceeds the mask
    closing: Whole = 0  # gaps in the mask that are narrower than this are filled first
    compensate: bool = False  # shift the fill's colour to that of its surroundings

    def region(self, mask: Tensor) -> Tensor:
        """The edit region: what the model is given as its hole."""
        return dilate(close(mask, self.closing), 2 * self.dilation + 1)

    def _weight(self, mask: Tensor) -> Tensor:
        if self.kind == "feather":
            return feathered(close(mask, self.closing), self.dilation)
        return blurred(self.region(mask)) if self.kind == "blur" else torch.ones_like(mask, dtype=torch.float32)

    def __call__(self, source: Tensor, fill: Tensor, mask: Tensor) -> Tensor:
        """Composite `fill` into `source`. `mask` is the object's mask, not the edit region."""
        offset = GAIN * colour_offset(source, fill, self.region(mask)) if self.compensate else 0.0
        pasted = []
        for old, new, hole in zip(source, fill, mask, strict=True):
            weight = self._weight(hole)[..., None]
            blend = weight * (new.float() + offset) + (1 - weight) * old.float()
            pasted.append(torch.where(weight > 0, blend.clamp(0, 255).round().byte(), old))
        return torch.stack(pasted)
