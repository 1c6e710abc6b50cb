"""Changes to how a Helios transformer treats its history tokens, made on top of stored weights."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_video.backbones.stored import Readers
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, option

AMPLIFIER = "history_key_scale"
HISTORY_LORAS = ("q_loras", "k_loras", "v_loras")


def _down(name: str, rank: int, width: int) -> Tensor:
    return torch.randn(rank, width, generator=torch.Generator().manual_seed(seed_of(name))) / rank


@option
class HistoryAttention:
    """Changes to attention over history. Unset fields follow the weights, and added tensors are trained."""

    amplify: Literal["per_head", "scalar"] | None = None  # scale history keys by a learnt factor, at first 7.58
    restrict: bool | None = None  # history tokens attend to history alone, so sampling can cache them
    lora_rank: Count | None = None  # the rank of a LoRA on the restricted history's queries, keys and values
    zero_timestep: bool | None = None  # history tokens are modulated as clean
    target_only_text: bool | None = None  # history tokens do not attend to the text

    @property
    def trained(self) -> tuple[str, ...]:
        return (AMPLIFIER,) * bool(self.amplify) + HISTORY_LORAS * bool(self.lora_rank)

    def changed(self, config: Mapping[str, Any]) -> dict[str, Any]:
        flags = {
            "restrict_self_attn": self.restrict,
            "zero_history_timestep": self.zero_timestep,
            "guidance_cross_attn": self.target_only_text,
        }
        result = {**config, **{name: value for name, value in flags.items() if value is not None}}
        for field, switch, setting in (
            ("amplify", "is_amplify_history", "history_scale_mode"),
            ("lora_rank", "restrict_lora", "restrict_lora_rank"),
        ):
            if (value := getattr(self, field)) is not None:
                if config.get(switch) and config[setting] != value:
                    raise UserError(f"attention.{field}={value}, but the weights have {config[setting]}; use that")
                result |= {switch: True, setting: value}
        if result.get("restrict_lora") and not result.get("restrict_self_attn"):
            raise UserError("a LoRA on the history needs restricted attention; set attention.restrict=true")
        return result

    def starts(self, config: Mapping[str, Any]) -> Readers:
        """Return the initial values of the tensors that these settings add."""
        heads, tensors = config["num_attention_heads"], dict[str, Any]()
        width = heads * config["attention_head_dim"]
        for layer in (f"blocks.{block}.attn1" for block in range(config["num_layers"])):
            if self.amplify:
                tensors[f"{layer}.{AMPLIFIER}"] = partial(torch.ones, heads if self.amplify == "per_head" else 1)
            for name in (f"{layer}.{lora}" for lora in HISTORY_LORAS if self.lora_rank):
                tensors[f"{name}.down.weight"] = partial(_down, name, self.lora_rank or 0, width)
                tensors[f"{name}.up.weight"] = partial(torch.zeros, width, self.lora_rank or 0)
        return tensors
