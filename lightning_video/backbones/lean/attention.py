"""Attention processors for the stock Wan and Helios classes. Tokens are `[B, N, width]`, history first."""

from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_video.backbones.lean.fused import rotated
from lightning_video.backbones.sequence import UNSPLIT, Split

Keys = tuple[Tensor, ...]  # keys and values, each [B, N, heads, d]; a text's may be followed by a picture's
KeyCache = dict[nn.Module, Keys]  # by attention layer


def _heads(attn: Any, x: Tensor) -> Tensor:
    return x.unflatten(2, (attn.heads, -1))


def _with_history_lora(x: Tensor, lora: nn.Module, tokens: Tensor, past: int) -> Tensor:
    return torch.cat([x[:, :past] + lora(tokens[:, :past]), x[:, past:]], 1) if past else x


class _Processor:
    _attention_backend = None  # set by diffusers
    _parallel_config = None


class SelfAttention(_Processor):
    """Self-attention. If `restricted`, history does not attend to the target, and may have its own adapters."""

    def __init__(self, restricted: bool = False) -> None:
        self.restricted = restricted

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return dispatch_attention_fn(query, key, value, backend=self._attention_backend)

    def __call__(
        self,
        attn: Any,
        x: Tensor,
        text: None,
        mask: None,
        rotary: Tensor,
        original_context_length: int,  # the number of target tokens
        target_only: bool = False,
        cache: KeyCache | None = None,
        split: Split = UNSPLIT,
    ) -> Tensor:
        """Attend over history and target. With `target_only`, history supplies keys and values but no queries.

        A call with history fills a `cache`. Later ones leave the history out, and attend to what the cache holds.
        """
        past = x.shape[1] - original_context_length
        first = past if target_only else 0
        query = attn.norm_q(attn.to_q(x[:, first:] if first else x))
        key, value = attn.norm_k(attn.to_k(x)), attn.to_v(x)
        if hasattr(attn, "q_loras"):
            query = _with_history_lora(query, attn.q_loras, x, past - first)
            key, value = (_with_history_lora(*pair, x, past) for pair in ((key, attn.k_loras), (value, attn.v_loras)))
        query = rotated(_heads(attn, query), rotary[:, first:], value.dtype)
        key = rotated(_heads(attn, key), rotary, value.dtype)
        query, key, value = (split.by_heads(each) for each in (query, key, _heads(attn, value)))
        past, results = past if split.ranks.size == 1 else split.past, []

        if self.restricted and past and not target_only:
            results.append(self._attend(query[:, :past], key[:, :past], value[:, :past]))
            query = query[:, past:]
        if past and hasattr(attn, "history_key_scale"):
            factor = 1 + (attn.max_scale - 1) * split.own_heads(
                attn.history_key_scale.sigmoid().view(-1, 1), attn.heads
            )
            key = torch.cat([(key[:, :past] * factor).to(key), key[:, past:]], 1)
        if cache is not None and past:
            cache[attn] = key[:, :past].clone(), value[:, :past].clone()
        elif cache is not None and attn in cache:
            key, value = (torch.cat(pair, 1) for pair in zip(cache[attn], (key, value), strict=True))
        results.append(self._attend(query, key, value))
        result = split.by_tokens(torch.cat(results, 1) if len(results) > 1 else results[0], attn.heads)
        return torch.as_tensor(attn.to_out[0](result.flatten(2).type_as(query)))


def text_keys(attn: Any, text: Tensor, picture: Tensor | None) -> Keys:
    keys = [attn.norm_k(attn.to_k(text)), attn.to_v(text)]
    if picture is not None:
        both = attn.norm_added_k(attn.add_k_proj(picture)), attn.add_v_proj(picture)
        keys += [x.repeat(len(text) // len(picture), 1, 1) for x in both]
    return tuple(_heads(attn, x.to(keys[1].dtype)) for x in keys)


class TextAttention(_Processor):
    def __call__(self, attn: Any, x: Tensor, keys: Keys, bias: Tensor | None, *_: None) -> Tensor:
        """Attend to the text. A logit `bias` goes through torch's SDPA, as few diffusers backends take one."""
        query = _heads(attn, attn.norm_q(attn.to_q(x)).to(keys[0].dtype))
        if bias is None:
            result = dispatch_attention_fn(query, *keys[:2], backend=self._attention_backend)
        else:
            q, k, v = (part.transpose(1, 2) for part in (query, *keys[:2]))
            result = F.scaled_dot_product_attention(q, k, v, attn_mask=bias.to(query.dtype)).transpose(1, 2)
        if keys[2:]:
            result = result + dispatch_attention_fn(query, *keys[2:], backend=self._attention_backend)
        return torch.as_tensor(attn.to_out[0](result.flatten(2).type_as(query)))
