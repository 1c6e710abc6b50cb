"""What the tests of LDR share."""

from pathlib import Path

import torch
import yaml

from lightning_video import options as o
from lightning_video.cli.command import CONF
from lightning_video.methods.ldr.phyworld import PhysicsBatch
from lightning_video.regimes import LDRRegime

PHYWORLD = Path(__file__).parents[2] / "phyworld"
SAMPLE, SPLIT = PHYWORLD / "sample.hdf5", PHYWORLD / "sample.json"


def sized(name, **changes):
    """The network of conf/model/<name>.yaml."""
    values = yaml.safe_load((CONF / "model" / f"{name}.yaml").read_text()) | changes
    return o.LDR(**{key: value for key, value in values.items() if key != "_target_"})


def built(size, distance=o.PixelPyramid(), **settings):
    role = o.Role(model=size, optim=o.Optim())
    regime = LDRRegime(predictor=role, distance=distance, **{"full_horizon_at": 0, **settings})
    regime.configure_model()
    return regime


def batch_of(frames):
    return PhysicsBatch(frames, None, None, None, None)


def discs(clip, size):
    """uint8 frames with hard-edged discs, given as [column, row, radius] or None: red, then blue."""
    frames, axis = torch.full((len(clip), size, size, 3), 255, dtype=torch.uint8), torch.arange(size)
    for frame, balls in zip(frames, clip, strict=True):
        for ball, colour in zip(balls, ([255, 0, 0], [0, 0, 255]), strict=False):
            if ball is not None:
                frame[(axis - ball[0]) ** 2 + (axis[:, None] - ball[1]) ** 2 <= ball[2] ** 2] = torch.tensor(
                    colour
                ).byte()
    return frames


VGG_CONVOLUTIONS = (0, 2, 5, 7, 10, 12, 14, 16, 19, 21, 23, 25, 28, 30, 32, 34)


def vgg_tensors():
    """Random weights under the names and shapes of VGG-19's features, and a token classifier."""
    widths, generator = [3, *[64] * 2, *[128] * 2, *[256] * 4, *[512] * 8], torch.Generator().manual_seed(0)
    tensors = {"classifier.0.weight": torch.zeros(1, 1)}
    for index, inputs, outputs in zip(VGG_CONVOLUTIONS, widths, widths[1:], strict=False):
        weight = torch.rand(outputs, inputs, 3, 3, generator=generator).sub_(0.5).mul_((24 / 9 / inputs) ** 0.5)
        tensors |= {f"features.{index}.weight": weight, f"features.{index}.bias": weight[:, 0, 0, 0].clone()}
    return tensors
