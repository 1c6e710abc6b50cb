"""Visualisations of a predicted frame, uint8 `[S, S, 3]`: its error map and its keypoints."""

import colorsys

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor


def error_map(truth: Tensor, prediction: Tensor) -> Tensor:
    """A heat map of the error: black for none, then red and yellow, and white from a quarter of the pixel range."""
    error = (4 * (truth.float() - prediction.float()).abs().mean(-1, keepdim=True) / 255).clamp(max=1)
    return (255 * (3 * error - torch.arange(3)).clamp(0, 1)).byte()


def with_keypoints(frame: Tensor, pose: Tensor) -> Tensor:
    """A dot on each keypoint of `pose` `[K, 3]` that is in view, and a ring at its spread, in a colour of its own."""
    image, half = Image.fromarray(frame.contiguous().numpy()), (len(frame) - 1) / 2
    pen = ImageDraw.Draw(image)
    for index, (x, y, spread) in enumerate(pose.tolist()):
        if abs(x) <= 1 and abs(y) <= 1:
            colour = tuple(int(v) for v in colorsys.hsv_to_rgb((index + 0.5) / len(pose), 1, 200))
            centre = (x + 1) * half, (y + 1) * half
            pen.circle(centre, min(max(spread, 0), 3) * half, outline=colour)
            pen.circle(centre, max(half / 32, 1), colour, outline="black" if half > 48 else None)
    return torch.from_numpy(np.array(image))
