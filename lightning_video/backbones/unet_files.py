"""U-Net weights from elsewhere: Moebius's bare state dicts, and folders of a stock `UNet2DConditionModel`."""

import inspect
import json
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_video.core.errors import UserError

PART = "unet"
STATE_DICT = "diffusion_pytorch_model.bin"
STOCK = "UNet2DConditionModel"
TOKENS = 20
BARE_CONFIG = {"_class_name": "MoebiusModel"}  # a file without a config has the published size, or the role's model's
_NEEDS_MORE_INPUT = ("addition_embed_type", "class_embed_type", "num_class_embeds")

Readers = Mapping[str, Callable[[], Tensor]]


def bare_file(path: Path) -> Path | None:
    """Return the state dict file that `path` is or holds, or None if a diffusers config lies beside it."""
    file = path if path.suffix == ".bin" else path / STATE_DICT
    config = file.with_name("config.json")
    described = file != path and config.is_file() and b'"_class_name"' in config.read_bytes()
    return file if file.is_file() and not described else None


def read_state_dict(path: Path) -> Readers:
    """Read a `torch.save` state dict without executing anything in it."""
    try:
        with path.open("rb") as file:
            is_archive = file.read(2) == b"PK"  # the older format cannot be mapped into memory
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
    except Exception as error:  # a damaged archive fails in many ways
        raise UserError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}); copy or download it again"
        ) from error
    if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
        raise UserError(f"{path} is not a bare state dict; save the network's state_dict() alone")
    return {name: partial(torch.as_tensor, value) for name, value in state.items()}


def with_tokens(stock: Mapping[str, Any], num_embeddings: int = TOKENS) -> dict[str, Any]:
    """Return the config of a `TokenUNetModel` around a stock U-Net, without dropout, which is not reproducible."""
    parameters = inspect.signature(pkgutil.resolve_name(f"diffusers.{STOCK}")).parameters
    unet = json.loads(json.dumps({name: stock.get(name, p.default) for name, p in parameters.items()}))
    del unet["dropout"]
    for name in _NEEDS_MORE_INPUT:
        if unet[name] is not None:
            raise UserError(f"a U-Net with {name}={unet[name]} needs more than tokens as input; give one without")
    width = unet["encoder_hid_dim"] or unet["cross_attention_dim"]
    own = {name: unet.pop(name) for name in ("in_channels", "out_channels", "block_out_channels")}
    tokens = {"embedding_dim": width[0] if isinstance(width, list) else width, "num_embeddings": num_embeddings}
    return {"_class_name": "TokenUNetModel", **own, **tokens, "unet": unet}


def adopted_config(config: dict[str, Any]) -> dict[str, Any]:
    """Convert a stock U-Net's config to a `TokenUNetModel`'s. Any other config is returned unchanged."""
    if config.get("_class_name") != STOCK:
        return config
    return with_tokens(config) | {"untrained_tokens": True}


def adopted_tensors(config: Mapping[str, Any], tensors: Readers) -> Readers:
    """Add a table of random tokens, the same on every machine, to a stock U-Net's weights."""
    if not config.get("untrained_tokens"):
        return tensors
    shape = config["num_embeddings"], config["embedding_dim"]
    uniform = torch.randint(-1774, 1775, shape, generator=torch.Generator().manual_seed(0)) / 1024  # variance 1
    return {"embedding_layer.weight": uniform.clone, **{f"diff_model.{name}": read for name, read in tensors.items()}}
