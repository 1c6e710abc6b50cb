"""Checkpoints of LDR's original code: a state dict, bare or under `model`, with the trainer's settings under `args`."""

import re
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_video.core.errors import UserError
from lightning_video.core.pickles import read_pickle

SIZE = 128  # the side of the published models' pictures, but for those at 256. A checkpoint does not state it.
_RESIDUAL_LAYERS = {"n1": 0, "c1": 2, "n2": 3, "c2": 5}
# The original's layers, and ours. In a block, the norm follows the convolution.
_LAYERS: dict[str, Callable[[re.Match[str]], str]] = {
    r"enc\.net\.(\d+)": lambda m: f"encoder.{m[1]}",
    r"g\.(\d+)": lambda m: f"correction.{m[1]}",
    r"warp\.hourglass\.enc\.blocks\.(\d+)\.(conv|norm)": lambda m: f"blend.down.{m[1]}.{0 + (m[2] == 'norm')}",
    r"warp\.hourglass\.dec\.ups\.(\d+)\.(conv|norm)": lambda m: f"blend.up.{m[1]}.{1 + (m[2] == 'norm')}",
    r"warp\.mask": lambda m: "blend.head",
    r"warp\.first\.(conv|norm)": lambda m: f"generator.down.0.{0 + (m[1] == 'norm')}",
    r"warp\.down_blocks\.(\d+)\.(conv|norm)": lambda m: f"generator.down.{int(m[1]) + 1}.{0 + (m[2] == 'norm')}",
    r"warp\.bottleneck\.r(\d+)\.([nc][12])": lambda m: f"generator.residuals.{m[1]}.layers.{_RESIDUAL_LAYERS[m[2]]}",
    r"warp\.up_blocks\.(\d+)\.(conv|norm)": lambda m: f"generator.up.{m[1]}.{1 + (m[2] == 'norm')}",
    r"warp\.final": lambda m: "generator.head",
}


def is_original(path: Path) -> bool:
    """Whether this is an archive of `torch.save` that names a tensor of the original. No tensor is read."""
    if path.suffix == ".ckpt" or not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(b"log_kappa" in archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))


def _renamed(name: str) -> str:
    """A name that is not the original's is kept, and then refused as surplus."""
    layer, _, kind = name.rpartition(".")
    return next((f"{ours(m)}.{kind}" for theirs, ours in _LAYERS.items() if (m := re.fullmatch(theirs, layer))), name)


def read_original(path: Path) -> tuple[dict[str, Any], Mapping[str, Callable[[], Tensor]]]:
    """Return the config of an `LDRModel`, and its tensors."""
    file = read_pickle(path)
    state = {_renamed(name.removeprefix("module.")): value for name, value in file.get("model", file).items()}
    if not state.keys() >= {"log_kappa", "correction.0.weight"}:
        raise UserError(f"{path} holds LDR's tensors neither bare nor under 'model'; save its state dict so")
    state["rho"], (width, inputs) = state.pop("log_kappa").view(1), state["correction.0.weight"].shape
    bound = file.get("args", {}).get("accel_scale", 0.5)
    config = {"_class_name": "LDRModel", "keypoints": inputs // 6, "correction_width": width, "bound": bound}
    return config, {name: partial(torch.as_tensor, x) for name, x in state.items()}
