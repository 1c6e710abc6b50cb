"""Helios's restricted self-attention, as a processor on the stock class: history does not see the target."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_video.backbones.lean.attention import SelfAttention


def restriction(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config's restricted-attention keys, which the stock class lacks, or nothing if it is off."""
    if not config.get("restrict_self_attn"):
        return {}
    lora = {"restrict_lora": True, "restrict_lora_rank": config.get("restrict_lora_rank", 128)}
    return {"restrict_self_attn": True, **(lora if config.get("restrict_lora") else {})}


def can_cache(network: Any) -> bool:
    """Whether the history's states depend on neither target, timestep nor text."""
    block = network.blocks[0]
    return bool(block.attn1.processor.restricted and network.zero_history_timestep and block.guidance_cross_attn)


class HistoryLora(nn.Module):
    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, rank, bias=False), nn.Linear(rank, width, bias=False)
        nn.init.normal_(self.down.weight, std=1 / rank)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return torch.as_tensor(self.up(self.down(x)))


def restrict(network: Any, config: Mapping[str, Any]) -> None:
    for block in network.blocks:
        block.attn1.set_processor(SelfAttention(restricted=True))
        for name in "qkv" if config.get("restrict_lora") else "":
            block.attn1.add_module(f"{name}_loras", HistoryLora(block.attn1.inner_dim, config["restrict_lora_rank"]))
