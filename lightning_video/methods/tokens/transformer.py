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

from lightning_video.backbones.architecture import Stock
from lightning_video.backbones.stored import Readers
from lightning_video.core.draws import seed_of
from lightning_video.core.errors import UserError
from lightning_video.core.option import Count, option
from lightning_video.methods.tokens.attention import SPATIAL, TEMPORAL, Cache, Pass, Step
from lightning_video.methods.tokens.layout import IMAGE, Layout

PART = "token_transformer"
DEVIATION = 0.02
# Of the norms that close each branch. At 1, the first branch is 50 times the embeddings, and drowns them.
BRANCH_GAIN = 0.1
_TEMPORAL = {"temporal_qkv", "temporal_out", "mix", "extra_position_table"}


def is_temporal(name: str) -> bool:
    """Whether a tensor is one of those that are added to the image model."""
    return not _TEMPORAL.isdisjoint(name.split("."))


def layout_of(config: Mapping[str, Any]) -> Layout:
    rows, columns = config["grid"]
    return Layout._make(config[name] for name in Layout._fields)._replace(grid=(rows, columns))


def temporal_start(config: Mapping[str, Any], backbone: Readers, seed: int) -> Readers:
    """The temporal tensors with which a model of this config starts from an image model's."""
    layout, width = layout_of(config), config["width"]

    def noise(layer: int) -> Tensor:
        stream = torch.Generator().manual_seed(seed_of(seed, "temporal_out", layer))
        return DEVIATION * torch.randn(width, width, generator=stream)

    def positions() -> Tensor:
        return backbone["position_table"]()[layout.position_offset :].repeat(layout.frames - 1, 1)

    tensors: dict[str, Any] = {"extra_position_table": positions}
    for layer in range(config["layers"]):
        own = {f"temporal_qkv.{kind}": backbone[f"blocks.{layer}.spatial_qkv.{kind}"] for kind in ("weight", "bias")}
        own |= dict.fromkeys(("temporal_out.bias", "mix"), partial(torch.zeros, width))
        own["temporal_out.weight"] = partial(noise, layer)
        tensors |= {f"blocks.{layer}.{name}": read for name, read in own.items()}
    return tensors


def _linear(inputs: int, outputs: int, deviation: float = DEVIATION) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=deviation)
    nn.init.zeros_(layer.bias)
    return layer


def _table(rows: int, width: int) -> nn.Parameter:
    return nn.Parameter(DEVIATION * torch.randn(rows, width))


class TokenBlock(nn.Module):
    """Each branch has a norm before it and one after it."""

    def __init__(self, index: int, layers: int, width: int, heads: int, temporal: bool) -> None:
        super().__init__()
        self.index, self.heads, narrow = index, heads, DEVIATION / math.sqrt(2 * layers)
        self.ln1, self.ln2, self.ln3, self.ln4 = (nn.LayerNorm(width) for _ in range(4))
        for norm in (self.ln2, self.ln4):
            nn.init.constant_(norm.weight, BRANCH_GAIN)
        self.spatial_qkv, self.spatial_out = _linear(width, 3 * width), _linear(width, width, narrow)
        self.fc1, self.fc2 = _linear(width, 4 * width), _linear(4 * width, width, narrow)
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

    def forward(self, x: Tensor, attention: Pass | Step, spatial_only: bool) -> Tensor:
        x = x + self.ln2(self._attention(self.ln1(x), attention, spatial_only))
        inner = F.gelu(self.fc1(self.ln3(x)), approximate="tanh")
        return torch.as_tensor(x + self.ln4(F.dropout(self.fc2(inner), attention.dropout)))


class TokenTransformerModel(ModelMixin, ConfigMixin):
    """Stage 0, the image model, has no temporal tensors. `durations` records those that it was trained on."""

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
        attention: Pass | Step
        if text_mask is not None:
            attention = Pass(self.layout, frames, text_mask, text_boost, dropout, cache)
        else:
            assert slot is not None and cache is not None
            attention = Step(self.layout, slot, cache, text_boost)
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
class TokenTransformer:
    """The size of a token transformer. The defaults are CogVideo's."""

    layers: Count = 48  # blocks
    width: Count = 3072  # of each token's vector
    heads: Count = 48  # of each attention channel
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
        """Only what is set: the regime fills in the rest."""
        given = {k: list(v) if k == "grid" else v for k, v in dataclasses.asdict(self).items() if v is not None}
        return {"_class_name": TokenTransformerModel.__name__, **given}

    def build(self) -> nn.Module:
        return Stock(self.config(), PART).build()
