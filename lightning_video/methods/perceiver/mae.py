"""Initialising the Perceiver encoder from a masked autoencoder (He et al., arXiv 2111.06377)."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from lightning_video.backbones.architecture import Stock
from lightning_video.core.errors import UserError
from lightning_video.core.pickles import read_pickle
from lightning_video.methods.perceiver.options import PART

_IN_BLOCK = {"ln1": "norm1", "qkv": "attn.qkv", "out": "attn.proj", "ln2": "norm2", "fc1": "mlp.fc1", "fc2": "mlp.fc2"}


def _read(path: Path) -> dict[str, Tensor]:
    if path.suffix != ".safetensors":
        found = read_pickle(path)
        return dict(found.get("model", found))
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is damaged ({error}); copy or download it again") from error


class FromMae(Stock):
    """Loads the blocks, the patch embedding and the last LayerNorm from an MAE file. Every expert starts as a copy."""

    def __init__(self, config: Mapping[str, Any], path: Path) -> None:
        super().__init__(config, PART)
        if not path.is_file():
            raise UserError(f"mae_path: {path} is not a file; give a .pth or .safetensors checkpoint")
        self.path = path

    @torch.no_grad()
    def build(self) -> nn.Module:
        network: Any = super().build()
        if network.log_scale.is_meta:
            return network
        tensors, names = _read(self.path), {"embedding.patch": "patch_embed.proj", "ln_out": "norm"}
        for number, block in enumerate(network.blocks):
            names |= {f"blocks.{number}.{ours}": f"blocks.{number}.{theirs}" for ours, theirs in _IN_BLOCK.items()}
            for gamma in (block.gamma1, block.gamma2):
                if gamma is not None:
                    gamma.fill_(1.0)  # MAE has no LayerScale
        for ours, theirs in names.items():
            layer = network.get_submodule(ours)
            for kind, parameter in layer.named_parameters():
                if (found := tensors.get(f"{theirs}.{kind}")) is None:
                    raise UserError(f"mae_path: {self.path} lacks {theirs}.{kind}; give a ViT of the model's depth")
                value = torch.cat([found.flatten(1) if found.ndim > 1 else found] * getattr(layer, "count", 1))
                if value.shape != parameter.shape:
                    raise UserError(f"mae_path: {theirs}.{kind} is {list(found.shape)}; give a ViT of the model's size")
                parameter.copy_(value)
        return network
