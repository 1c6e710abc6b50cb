"""Converting between Wan and Helios. A Wan model equals a Helios one that is called without history."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.helios.architecture import HELIOS
from lightning_video.backbones.stored import Readers
from lightning_video.backbones.wan.architecture import WAN
from lightning_video.core.errors import UserError

HISTORY_PATCHES = {"patch_short": 1, "patch_mid": 2, "patch_long": 4}  # each one's size, in patches of the target
_TABLE = "scale_shift_table"


def _fixed(head_width: int) -> dict[str, Any]:
    """Return the Helios settings that Wan's class hard-codes."""
    space = 2 * (head_width // 6)
    return {"rope_dim": [head_width - 2 * space, space, space], "rope_theta": 10000.0, "is_amplify_history": False}


def helios_config(config: Mapping[str, Any]) -> dict[str, Any]:
    wan = Stock(config, "transformer").config()
    if wan["in_channels"] != (wan["out_channels"] or wan["in_channels"]) or wan["image_dim"] or "boundary_ratio" in wan:
        kind = "has two experts" if "boundary_ratio" in wan else "is an image-to-video one"
        raise UserError(f"this Wan model {kind}, and cannot be given history; use +experiment=wan, or a 2.1 T2V model")
    if list(wan["patch_size"]) != [1, 2, 2]:
        raise UserError(f"this Wan model has patch_size={wan['patch_size']}; give one with the usual [1, 2, 2]")
    helios = wan | _fixed(wan["attention_head_dim"]) | {"_class_name": HELIOS}
    return Stock(helios, "transformer").config()


def wan_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `helios_config`. Refuse a model that Wan's class cannot represent."""
    for name, value in _fixed(config["attention_head_dim"]).items():
        if config[name] != value:
            raise UserError(
                f"this model has {name}={config[name]}, and Wan's class has {value} built in, so it would give other "
                "outputs; start from a Wan model"
            )
    return Stock({**config, "_class_name": WAN}, "transformer").config()


def _spread(read: Callable[[], Tensor], size: int) -> Tensor:
    """Inflate a patch embedding's kernel by `size` on each axis, so that it embeds the mean of those cells."""
    weight = read()
    for dim in (2, 3, 4):
        weight = weight.repeat_interleave(size, dim)
    return weight / size**3


def modern_name(name: str) -> str:
    """Map a tensor name of Wan, or of an early Helios export, to the Helios class's name."""
    return f"norm_out.{name}" if name == _TABLE else name.removeprefix("multi_term_memory_patch.")


def helios_tensors(wan: Readers) -> Readers:
    """Rename Wan's tensors for Helios, and initialise the history convolutions from the patch embedding."""
    tensors = {modern_name(k): read for k, read in wan.items()}
    if "patch_embedding.weight" in wan and "patch_embedding.bias" in wan:
        for name, size in HISTORY_PATCHES.items():
            tensors[f"{name}.weight"] = partial(_spread, wan["patch_embedding.weight"], size)
            tensors[f"{name}.bias"] = wan["patch_embedding.bias"]
    return tensors


def without_history(tensors: Readers) -> Readers:
    """Drop the history convolutions and restore Wan's names. This also works on an adapter's tensors."""
    kept = {name: read for name, read in tensors.items() if name.partition(".")[0] not in HISTORY_PATCHES}
    return {name.removeprefix("norm_out."): read for name, read in kept.items()}
