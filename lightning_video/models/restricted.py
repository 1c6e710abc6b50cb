"""Helios's restricted self-attention, as a processor on the stock class: history does not see the target."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers.transformer_helios import HeliosAttnProcessor, apply_rotary_emb_transposed
from torch import Tensor, nn

KeyValues = dict[nn.Module, tuple[Tensor, Tensor]]  # of the history, for each attention layer


def restriction(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of a config, under Helios's names, that the stock class does not know. None if it is unrestricted."""
    if not config.get("restrict_self_attn"):
        return {}
    lora = {"restrict_lora": True, "restrict_lora_rank": config.get("restrict_lora_rank", 128)}
    return {"restrict_self_attn": True, **(lora if config.get("restrict_lora") else {})}


def can_cache(config: Mapping[str, Any]) -> bool:
    """Whether the history's states depend on neither target, timestep nor text."""
    return all(config.get(flag) for flag in ("restrict_self_attn", "zero_history_timestep", "guidance_cross_attn"))


class HistoryLora(nn.Module):
    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, rank, bias=False), nn.Linear(rank, width, bias=False)
        nn.init.normal_(self.down.weight, std=1 / rank)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return torch.as_tensor(self.up(self.down(x)))


class RestrictedProcessor(HeliosAttnProcessor):
    cache: KeyValues | None = None

    def __call__(
        self, attn: Any, x: Tensor, text: None, mask: None, rotary_emb: Tensor, original_context_length: int
    ) -> Tensor:
        past = x.shape[1] - original_context_length
        parts = [attn.norm_q(attn.to_q(x)), attn.norm_k(attn.to_k(x)), attn.to_v(x)]
        if past and hasattr(attn, "q_loras"):
            loras = (attn.q_loras, attn.k_loras, attn.v_loras)
            parts = [
                torch.cat([p[:, :past] + f(x[:, :past]), p[:, past:]], 1) for p, f in zip(parts, loras, strict=True)
            ]
        query, key, value = (part.unflatten(2, (attn.heads, -1)) for part in parts)
        query, key = (apply_rotary_emb_transposed(part, rotary_emb) for part in (query, key))

        earlier, results = (key[:, :past], value[:, :past]), []
        if past:
            results.append(dispatch_attention_fn(query[:, :past], *earlier, backend=self._attention_backend))
            if attn.is_amplify_history:
                factor = 1 + (attn.max_scale - 1) * attn.history_key_scale.sigmoid().view(-1, 1)
                earlier = (earlier[0] * factor).to(key), earlier[1]
        if self.cache is not None:
            earlier = self.cache.setdefault(attn, earlier)
        seen = (torch.cat([old, new[:, past:]], 1) for old, new in zip(earlier, (key, value), strict=True))
        results.append(dispatch_attention_fn(query[:, past:], *seen, backend=self._attention_backend))
        return torch.as_tensor(attn.to_out[0](torch.cat(results, 1).flatten(2).type_as(query)))


def restrict(network: Any, config: Mapping[str, Any]) -> None:
    for block in network.blocks:
        block.attn1.set_processor(RestrictedProcessor())
        for name in "qkv" if config.get("restrict_lora") else "":
            block.attn1.add_module(f"{name}_loras", HistoryLora(block.attn1.inner_dim, config["restrict_lora_rank"]))


@contextmanager
def caching(network: Any, cache: KeyValues) -> Iterator[None]:
    """A call with history fills an empty `cache`. Later calls leave the history out, and attend to what it holds."""
    for block in network.blocks:
        block.attn1.processor.cache = cache
    try:
        yield
    finally:
        for block in network.blocks:
            block.attn1.processor.cache = None
