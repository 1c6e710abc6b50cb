"""CogVideo's transformer (arXiv 2205.15868): an image model whose layers gain a temporal attention channel."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_video.backbones.architecture import NetworkSize
from lightning_video.backbones.stored import Readers
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, option
from lightning_video.methods.tokens.attention import SPATIAL, TEMPORAL, Cache, CachedAttention, FullAttention
from lightning_video.methods.tokens.layout import IMAGE, Layout

PART = "token_transformer"
INIT_STD = 0.02
# The initial gain of each branch's last norm. At 1, the first branch would be 50 times the embeddings and drown them.
BRANCH_GAIN = 0.1
_TEMPORAL = {"temporal_qkv", "temporal_out", "mix", "extra_position_table"}


def is_temporal(name: str) -> bool:
    """Whether a tensor belongs to the temporal channel, which the video stages add to the image model."""
    return not _TEMPORAL.isdisjoint(name.split("."))


def layout_of(config: Mapping[str, Any]) -> Layout:
    rows, columns = config["grid"]
    return Layout._make(config[name] for name in Layout._fields)._replace(grid=(rows, columns))


def temporal_start(config: Mapping[str, Any], backbone: Readers, seed: int) -> Readers:
    """Initialise the temporal channel's tensors from those of the image model, `backbone`."""
    layout, width = layout_of(config), config["width"]

    def noise(layer: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed_of(seed, "temporal_out", layer))
        return INIT_STD * torch.randn(width, width, generator=generator)

    def positions() -> Tensor:
        return backbone["position_table"]()[layout.position_offset :].repeat(layout.frames - 1, 1)

    tensors: dict[str, Any] = {"extra_position_table": positions}
    for layer in range(config["layers"]):
        block = {f"temporal_qkv.{kind}": backbone[f"blocks.{layer}.spatial_qkv.{kind}"] for kind in ("weight", "bias")}
        block |= dict.fromkeys(("temporal_out.bias", "mix"), partial(torch.zeros, width))
        block["temporal_out.weight"] = partial(noise, layer)
        tensors |= {f"blocks.{layer}.{name}": read for name, read in block.items()}
    return tensors


def _linear(inputs: int, outputs: int, std: float = INIT_STD) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer


def _table(rows: int, width: int) -> nn.Parameter:
    return nn.Parameter(INIT_STD * torch.randn(rows, width))


class TokenBlock(nn.Module):
    """A transformer block with sandwich norms: one before and one after each branch."""

    def __init__(self, index: int, layers: int, width: int, heads: int, temporal: bool) -> None:
        super().__init__()
        self.index, self.heads, out_std = index, heads, INIT_STD / math.sqrt(2 * layers)
        self.ln1, self.ln2, self.ln3, self.ln4 = (nn.LayerNorm(width) for _ in range(4))
        for norm in (self.ln2, self.ln4):
            nn.init.constant_(norm.weight, BRANCH_GAIN)
        self.spatial_qkv, self.spatial_out = _linear(width, 3 * width), _linear(width, width, out_std)
        self.fc1, self.fc2 = _linear(width, 4 * width), _linear(4 * width, width, out_std)
        if temporal:
            self.temporal_qkv, self.temporal_out = _linear(width, 3 * width), _linear(width, width)
            self.mix = nn.Parameter(torch.zeros(width))

    def _heads(self, qkv: Tensor) -> Any:
        return qkv.unflatten(2, (3, self.heads, -1)).unbind(2)

    def _attention(self, x: Tensor, attention: Any, spatial_only: bool) -> Tensor:
        q, k, v = self._heads(self.spatial_qkv(x))
        slots: Tensor = attention.slots(self.index, SPATIAL, q, k, v, self.spatial_out)
        if not spatial_only:
            over_time = attention.slots(self.index, TEMPORAL, *self._heads(self.temporal_qkv(x)), self.temporal_out)
            slots = over_time + self.mix.sigmoid() * (slots - over_time)
        return torch.cat([attention.text(q, k, v, self.spatial_out), slots], 1) if attention.text_length else slots

    def forward(self, x: Tensor, attention: FullAttention | CachedAttention, spatial_only: bool) -> Tensor:
        x = x + self.ln2(self._attention(self.ln1(x), attention, spatial_only))
        inner = F.gelu(self.fc1(self.ln3(x)), approximate="tanh")
        return torch.as_tensor(x + self.ln4(F.dropout(self.fc2(inner), attention.dropout)))


class TokenTransformerModel(ModelMixin, ConfigMixin):
    """CogVideo's transformer. Stage 0, the image model, has no temporal channel; `durations` are those trained on."""

    _supports_gradient_checkpointing = True
    _repeated_blocks = ["TokenBlock"]  # noqa: RUF012

    @register_to_config
    def __init__(
        self,
        layers: int = 48,
        width: int = 3072,
        heads: int = 48,
        codes: int = 20000,
        vocabulary: int = 150010,
        text_length: int = 64,
        position_offset: int = 512,
        grid: Sequence[int] = (20, 20),
        frames: int = 5,
        stage: int = IMAGE,
        window: int | None = None,
        durations: Sequence[float] = (),
    ) -> None:
        super().__init__()
        self.layout = Layout(text_length, (grid[0], grid[1]), frames, position_offset, stage, window)
        self.codes, self.gradient_checkpointing = codes, False
        self.token_table = _table(vocabulary, width)
        self.position_table = _table(position_offset + self.layout.area, width)
        self.blocks = nn.ModuleList(TokenBlock(index, layers, width, heads, stage != IMAGE) for index in range(layers))
        self.ln_final = nn.LayerNorm(width)
        if stage != IMAGE:
            self.extra_position_table = _table((frames - 1) * self.layout.area, width)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        text_mask: Tensor | None = None,
        frames: tuple[int, ...] = (),
        slot: int | None = None,
        cache: Cache | None = None,
        spatial_only: bool = False,
        text_boost: float = 0.0,
        dropout: float = 0.0,
    ) -> Tensor:
        """The logits of each slot, `[B, N, codes]`: for text and whole `frames`, or for one `slot` after `cache`."""
        attention: FullAttention | CachedAttention
        if text_mask is not None:
            attention = FullAttention(self.layout, frames, text_mask, text_boost, dropout, cache)
        else:
            assert slot is not None and cache is not None
            attention = CachedAttention(self.layout, slot, cache, text_boost)
        x = F.dropout(F.embedding(input_ids, self.token_table) + self._positions(position_ids), dropout)
        for block in self.blocks:
            arguments = (x, attention, spatial_only or self.layout.stage == IMAGE)
            recompute = self.gradient_checkpointing and torch.is_grad_enabled()
            x = self._gradient_checkpointing_func(block, *arguments) if recompute else block(*arguments)
        return F.linear(self.ln_final(x[:, attention.text_length :]), self.token_table[: self.codes])

    def _positions(self, ids: Tensor) -> Tensor:
        if self.layout.stage == IMAGE:
            return F.embedding(ids, self.position_table)
        return F.embedding(ids, torch.cat([self.position_table, self.extra_position_table]))


@option
class TokenTransformer(NetworkSize):
    """The size of a token transformer. The defaults are CogVideo's."""

    layers: Count = 48  # the number of transformer blocks
    width: Count = 3072  # the hidden size
    heads: Count = 48  # the number of heads in each attention channel
    text_length: Count = 64  # tokens of duration and caption that are kept
    position_offset: Count = 512  # the position of a frame's first code
    grid: tuple[Count, Count] | None = None  # rows and columns of codes in a frame; by default the data's
    vocabulary: Count | None = None  # rows of the token table; by default what the two tokenizers need

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"width={self.width} must be a multiple of heads={self.heads}")
        if self.position_offset < self.text_length:
            raise UserError(f"position_offset={self.position_offset} must be at least text_length={self.text_length}")

    def config(self) -> dict[str, Any]:
        """Return only the fields that are set. The regime fills in the rest."""
        given = {k: list(v) if k == "grid" else v for k, v in dataclasses.asdict(self).items() if v is not None}
        return {"_class_name": TokenTransformerModel.__name__, **given}
